"""What `compute/ray_internals.py` assumes of Ray. If one of these fails, a new release has changed it."""

import ast
import inspect
import pkgutil
from pathlib import Path

import pytest

import orchestrator

PACKAGE = Path(orchestrator.__file__).parent
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("ray._private.node:Node", ["ray_params", "head", "shutdown_at_exit", "spawn_reaper"]),
        ("ray._private.node:Node.start_api_server", []),
        ("ray._private.node:Node.start_monitor", []),
        ("ray._private.utils:get_dashboard_dependency_error", []),
        ("ray._private.services:get_node_ip_address", ["address"]),
        ("ray._private.parameter:RayParams", ["node_ip_address", "gcs_address", "dashboard_agent_listen_port"]),
        ("ray._private.state:state.get_draining_nodes", []),
        ("ray._private.state:state.available_resources_per_node", []),
        ("ray._private.state:state.get_max_resources_from_cluster_config", []),
        ("ray.train.torch.config:_setup_torch_process_group", ["init_method"]),
        ("ray.train.torch.config:_TorchBackend.on_start", ["worker_group", "backend_config"]),
        ("ray.train.torch:TorchTrainer._create_default_callbacks", []),
        ("ray.train.v2._internal.execution.callback:WorkerGroupCallback.after_worker_group_start", ["worker_group"]),
        ("ray.train.v2._internal.execution.worker_group.state:WorkerGroupState", ["placement_group_handle"]),
    ],
)
def test_a_private_function_takes_what_we_pass(name, parameters):
    assert set(parameters) <= inspect.signature(pkgutil.resolve_name(name)).parameters.keys()


@pytest.mark.parametrize(
    ("caller", "callee"),
    [
        ("ray._private.node:Node.start_head_processes", "self.start_api_server("),
        ("ray._private.node:Node.start_head_processes", "self.start_monitor("),
        ("ray.train.torch.config:_TorchBackend.on_start", "_setup_torch_process_group"),
        ("ray._private.services", "ENABLE_RAY_CLUSTER"),
    ],
)
def test_ray_still_uses_what_we_replace(caller, callee):
    assert callee in inspect.getsource(pkgutil.resolve_name(caller))


def test_no_other_module_imports_rays_insides_or_patches_with_mocks():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "compute/ray_internals.py"}:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        imported += [
            f"{node.module}.{alias.name}" for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names
        ]
        assert [name for name in imported if name.startswith("unittest") or (name[:4] == "ray." and "._" in name)] == []
