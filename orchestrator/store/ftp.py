"""fsspec's FTP, which by itself takes any failure for an empty folder or a missing file, and never reconnects."""

from __future__ import annotations

import errno
import ftplib
from collections.abc import Callable
from functools import partial
from typing import Any

from fsspec.implementations.ftp import FTPFileSystem


class FileTransfer(FTPFileSystem):
    def _connect(self) -> None:
        try:
            super()._connect()
        except ftplib.error_perm as error:
            raise PermissionError(errno.EACCES, str(error)) from None
        for name in ("putline", "getresp"):
            setattr(self.ftp, name, partial(self._or_hang_up, getattr(self.ftp, name)))

    def _or_hang_up(self, exchange: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return exchange(*arguments)
        except (ftplib.error_temp, ftplib.error_reply, EOFError, OSError) as error:
            self.clear_instance_cache()
            raise ConnectionError(str(error) or "the server has hung up") from None

    def ls(self, path: str, detail: bool = True, **options: Any) -> Any:
        if not (found := super().ls(path, detail, **options)):
            try:
                self.ftp.dir(self._strip_protocol(path), lambda line: None)
            except ftplib.error_perm as error:
                raise PermissionError(errno.EACCES, str(error), path) from None
        return found

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **options: Any) -> bytes:
        """On a connection of its own, since servers differ in how they answer a transfer that is broken off."""
        self.clear_instance_cache()
        with self.ftp.sock:
            self.ftp.voidcmd("TYPE I")
            try:
                channel = self.ftp.transfercmd(f"RETR {self._strip_protocol(path)}", start or None)
            except ftplib.error_perm as error:
                self.info(path)  # One code stands for a missing file and a forbidden one.
                raise PermissionError(errno.EACCES, str(error), path) from None
            with channel, channel.makefile("rb") as stream:
                data = stream.read(-1 if end is None else end - (start or 0))
            if end is None or len(data) < end - (start or 0):
                self.ftp.voidresp()  # Tells the file's end from a cut.
            return data
