"""Pages a second for each core, from many hosts on loopback: `python -m benchmarks.crawler`.

The whole crawl step runs in this process, and only its CPU time counts. The hosts are served by another process.
Beside it stands aiohttp alone, which fetches the same pages and does nothing with them.
"""

import argparse
import asyncio
import gc
import multiprocessing
import random
import resource
import socket
import tempfile
import time
from pydoc_data.topics import topics

import aiohttp

import orchestrator.corpus.sources.crawler.rounds  # noqa: F401  (imports are not timed)
from benchmarks.common import print_table
from orchestrator.config.schema import Config
from orchestrator.corpus.steps import source_steps
from tests.support.jobs import build

PROSE = " ".join(" ".join(topics.values()).replace("<", "").split())
ROBOTS = b"User-agent: *\nDisallow: /admin/\nDisallow: /*?print=\n"
# Kilobytes, links to the site's first pages as in a menu, and links to any of its pages.
PAGES = {"small": (10, 10, 5), "ordinary": (60, 40, 20), "heavy": (200, 120, 60)}


def page(number, kilobytes, menu, others):
    chance = random.Random(number)
    targets = [*range(menu), *(chance.randrange(5000) for _ in range(others))]
    links = "".join(f'<li><a class="item" href="/articles/{target}">Article {target}</a></li>' for target in targets)
    starts = (chance.randrange(len(PROSE) - 200) for _ in range((kilobytes * 1000 - len(links)) // 200))
    text = "".join(f'<div class="row"><p><span>{PROSE[start : start + 157]}</span></p></div>' for start in starts)
    return f"<!doctype html><html><body><ul>{links}</ul>{text}</body></html>".encode()


def serve(listeners, shape):
    bodies = [page(number, *shape) for number in range(200)]

    async def answer(reader, writer):
        try:
            while True:
                name = (await reader.readuntil(b"\r\n\r\n")).split()[1].rpartition(b"/")[2]
                body = bodies[int(name) % len(bodies)] if name.isdigit() else ROBOTS
                writer.write(
                    b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nContent-Length: %d\r\n\r\n" % len(body) + body
                )
        except (asyncio.IncompleteReadError, OSError):
            writer.close()

    async def main():
        servers = [await asyncio.start_server(answer, sock=listener) for listener in listeners]
        await servers[0].serve_forever()

    asyncio.run(main())


def crawl(hosts, pages):
    settings = {"seeds": [f"{host}/articles/0" for host in hosts], "max_pages": pages, "allow_private": True}
    config = Config.model_validate({"corpus": {"sources": [{"crawl": settings}]}})
    with tempfile.TemporaryDirectory() as store:
        return build(source_steps(config)[0].needs[0], config, store).summary["pages"]


def fetch_only(hosts, pages):
    async def from_host(session, host):
        for number in range(pages // len(hosts)):
            async with session.get(f"{host}/articles/{number}") as response:
                await response.read()

    async def main():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(from_host(session, host) for host in hosts))

    asyncio.run(main())
    return pages // len(hosts) * len(hosts)


def rate(function, hosts, pages):
    began = time.process_time()
    return function(hosts, pages) / (time.process_time() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=200)
    parser.add_argument("--pages", type=int, default=6000)
    options, rows = parser.parse_args(), []
    gc.freeze()  # The tests' helpers import torch, which a crawler does not, and collections would search it all.
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for name, shape in PAGES.items():
        listeners = [socket.create_server((f"127.0.{1 + n // 250}.{1 + n % 250}", 0)) for n in range(options.hosts)]
        hosts = ["http://{}:{}".format(*listener.getsockname()) for listener in listeners]
        server = multiprocessing.get_context("fork").Process(target=serve, args=(listeners, shape), daemon=True)
        server.start()
        for listener in listeners:
            listener.close()
        rates = [f"{rate(function, hosts, options.pages):,.0f}" for function in (crawl, fetch_only)]
        server.kill()
        peak = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10
        rows.append([f"{name}: {shape[0]} kB, {sum(shape[1:])} links", *rates, peak])
    title = f"Pages a second for each core, {options.pages:,} pages from {options.hosts} hosts"
    print_table(title, ["Pages", "Crawler", "aiohttp alone", "Peak MB above the imports"], rows)


if __name__ == "__main__":
    main()
