"""Import this before SGLang. Without a GPU, it lets one token with one slot run in Triton's interpreter."""

import os
from types import SimpleNamespace

import torch

if torch.cuda.is_available():
    from sglang.srt.runtime_context import get_context

    torch.set_default_device("cuda")
    get_context().override_server_args().install()
else:
    os.environ["TRITON_INTERPRET"] = "1"
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe, fused_moe_triton_config
    from triton.runtime import interpreter

    # The interpreter reads a loop's bound with int(array), which NumPy 2.4 refuses.
    def patch(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch
    off = SimpleNamespace(enable_fused_moe_sum_all_reduce=False, enable_deterministic_inference=False)
    fused_moe.get_exec = fused_moe_triton_config.get_exec = lambda: SimpleNamespace(
        moe=off, deterministic=off
    )
    fused_moe_triton_config.get_device_name = lambda: "interpreter"
    # On CUDA's path, the one helper that such a call needs lists slot 0 in a block of padding.
    fused_moe._is_cuda = True
    fused_moe.moe_align_block_size = lambda ids, block, _: (
        torch.arange(block),
        ids[0],
        torch.tensor([block]),
    )
