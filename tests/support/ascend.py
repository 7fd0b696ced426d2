"""The Ascend adapter on the CPU, over stand-ins under the schemas and shape functions of the torch_npu wheel.

.ci/fetch-torch-npu
moespec certify --backend tests/support/ascend.py:StandInBackend --tier quick
"""

import contextlib
import functools
import os
import runpy
import sys
import types
from pathlib import Path

import torch
import torch.distributed as dist
import yaml
from torch.utils._pytree import tree_leaves, tree_map_only

from moespec.backends.ascend import AscendBackend
from moespec.conformance import Unavailable

HERE = Path(__file__).parent
WHEELS = HERE.parents[1] / "build" / "torch_npu"
OLDEST, NEWEST = "2.9.0", "2.14.0"
WHEEL = WHEELS / os.environ.get("MOESPEC_TORCH_NPU_VERSION", NEWEST)
MISSING = f"the torch_npu wheels are not unzipped in {WHEELS}: run .ci/fetch-torch-npu"

# The six signatures of vllm-ascend's dispatch_ffn_combine, by the release that brought each. No wheel that
# can be loaded here holds them.
_WEIGHTS = "Tensor x, Tensor[] weight1, Tensor[] weight2, Tensor expert_idx, Tensor[] scale1, Tensor[] scale2"
_REST = "Tensor probs, str group, int max_output_size"
_OUTS, _MASK = "Tensor! out, Tensor! expert_token_nums", "Tensor? x_active_mask=None"
_BOTH = "(Tensor out, Tensor expert_token_nums)"
SIGNATURES = {
    "0.12.0rc1": f"({_WEIGHTS.replace('[]', '')}, {_REST}, Tensor! out) -> Tensor",
    "0.13.0rc2": f"({_WEIGHTS}, {_REST}, Tensor! out) -> Tensor",
    "0.13.0rc3": f"({_WEIGHTS}, {_REST}, float swiglu_limit, Tensor! out) -> Tensor",
    "0.15.0rc1": f"({_WEIGHTS}, {_REST}, {_OUTS}) -> {_BOTH}",
    "0.19.1rc1": f"({_WEIGHTS}, Tensor[]? bias1, Tensor[]? bias2, {_REST}, {_OUTS}, {_MASK}) -> {_BOTH}",
    "0.20.2rc1": f"({_WEIGHTS}, Tensor[] bias1, Tensor[] bias2, {_REST}, {_OUTS}, {_MASK}, "
    f"float swiglu_limit=1000000.0) -> {_BOTH}",
}


def _module(name, **members):
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(members)
    return module


def _checked(op, stand_in):
    """Huawei's shape function must accept the call, and agree with the stand-in about the outputs."""

    def kernel(*args, **kwargs):
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        expected, outputs = op(*meta_args, **meta_kwargs), stand_in(*args, **kwargs)
        for promised, got in zip(tree_leaves(expected), tree_leaves(outputs), strict=True):
            assert (promised.dtype, promised.shape) == (got.dtype, got.shape), op
        return outputs

    return kernel


def _install_torch_npu(stand_ins):
    root = WHEEL / "torch_npu"
    text = (root / "csrc/aten/npu_native_functions_by_codegen.yaml").read_text("utf-8")
    table = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    library = torch.library.Library("npu", "FRAGMENT")
    for entry in table["custom"] + (table.get("custom_autograd") or []):
        # The wheel may be for an older torch, which had named tensors.
        if "Dimname" not in entry["func"]:
            library.define(entry["func"])

    # The shape functions import these. The extra dtypes are plain numbers.
    dtypes = ("int4", "hifloat8", "float8_e5m2", "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn_x2")
    codes = dict(zip((*dtypes, "float4_e1m2fn_x2"), (285, 290, 291, 292, 293, 296, 297), strict=True))
    config = types.SimpleNamespace(allow_internal_format=False)
    npu = _module("torch_npu.npu", config=config, get_soc_version=lambda: 251)
    torch_npu = _module("torch_npu", npu=npu, **codes)
    error_codes = types.SimpleNamespace(PARAM=1, TYPE=2, VALUE=3, NOT_SUPPORT=4)
    _module("torch_npu.utils._error_code", ErrCode=error_codes, ops_error=lambda code: f" [{code}]")
    _module("torch_npu.npu.utils", get_cann_version=lambda *_, **__: "8.5.0")
    _module("torch_npu.npu._backends", get_soc_version=npu.get_soc_version)
    shape_functions = runpy.run_path(str(root / "op_plugin/meta/_meta_registrations.py"))

    for stand_in in stand_ins.TORCH_NPU:
        op = getattr(torch.ops.npu, stand_in.__name__)
        # The wheels have no shape function under these names.
        unchecked = stand_in in (stand_ins.npu_convert_weight_to_int4pack, stand_ins.npu_format_cast)
        library.impl(stand_in.__name__, stand_in if unchecked else _checked(op, stand_in), "CPU")
        setattr(torch_npu, stand_in.__name__, op)
    return library, shape_functions


@contextlib.contextmanager
def vllm_ascend(release):
    """Its operator is registered for as long as this lasts."""
    stand_ins, _ = install()

    def kernel(*args):
        names = [each.name for each in torch.ops._C_ascend.dispatch_ffn_combine.default._schema.arguments]
        # The dispatcher leaves out trailing arguments that have their defaults.
        given = dict(zip(names, args, strict=False))
        for bias in (given.pop("bias1", None), given.pop("bias2", None)):
            assert [each.shape for each in bias or ()] == [(0,)] * (release == "0.20.2rc1")
        return stand_ins.dispatch_ffn_combine(**given)

    with torch.library._scoped_library("_C_ascend", "FRAGMENT") as library:

        @functools.cache
        def enable_custom_op():
            library.define(f"dispatch_ffn_combine{SIGNATURES[release]}")
            library.impl("dispatch_ffn_combine", kernel, "CPU")

        _module("vllm_ascend.utils", enable_custom_op=enable_custom_op)
        yield


@functools.cache
def install():
    """Once a process. The registrations last as long as the cache holds the result."""
    if not WHEEL.is_dir():
        raise Unavailable(MISSING)
    stand_ins = types.SimpleNamespace(**runpy.run_path(str(HERE / "ascend_stand_ins.py")))
    _module("mindspeed.ops.npu_all_to_all_all_gather_bmm", **vars(stand_ins))
    _module("mindspeed.ops.npu_bmm_reduce_scatter_all_to_all", **vars(stand_ins))
    return stand_ins, _install_torch_npu(stand_ins)


class StandInBackend(AscendBackend):
    name = "ascend-stand-in"
    opset = AscendBackend.opset
    simulated = True
    release = "0.20.2rc1"

    def __init__(self):
        self._stand_ins, _ = install()
        super().__init__("cpu")
        assert sys.modules["torch_npu"].npu.config.allow_internal_format

    def run(self, op, inputs, attrs):
        def get_hccl_comm_name(transport, rank):
            assert rank == dist.get_rank()
            (group,) = (
                group for group in self.groups.values() if group._get_backend(self.device) is transport
            )
            name = f"hccl_{group.group_name}"
            self._stand_ins.communicators[name] = group
            return name

        torch._C._distributed_c10d.Backend.get_hccl_comm_name = get_hccl_comm_name
        with vllm_ascend(self.release):
            return super().run(op, inputs, attrs)
