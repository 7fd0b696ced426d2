"""Tiny random models of any family, and a comparison with an export that shares no code with the exporter."""

import dataclasses

import numpy as np
import onnx
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import moespec
from moespec.runtime.attention import with_own_attention

VOCABULARY = 96
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role[0] }}:{{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}{% generation %}a:{% endgeneration %}{% endif %}"
)

# Each family takes those of these settings that its configuration has.
_SETTINGS = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    4096: "max_position_embeddings",
    64: "hidden_size",
    32: """intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size shared_experts_intermediate_size expert_ffn_hidden_size
        ffn_hidden_size dense_intermediate_size prefix_dense_intermediate_size mlp_only_intermediate_size
        q_lora_rank kv_lora_rank
        router_hidden_size first_dense_intermediate_size mamba_d_head global_head_dim""",
    16: """head_dim swa_head_dim qk_nope_head_dim linear_head_dim linear_key_head_dim mamba_head_dim
        hidden_size_per_layer_input rel_extent index_head_dim index_n_heads""",
    8: """num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim v_head_dim
        linear_value_head_dim mamba_d_state ssm_state_size mamba_dt_rank mamba_chunk_size chunk_size""",
    6: "sliding_window sliding_window_size index_topk",
    4: """num_attention_heads swa_num_attention_heads linear_num_heads linear_num_value_heads
        mamba_n_heads mamba_num_heads n_group num_expert_group zero_expert_num""",
    2: """num_hidden_layers num_key_value_heads swa_num_key_value_heads linear_num_key_heads n_groups
        topk_group num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts""",
    1: "first_k_dense_replace num_dense_layers dense_mlp_idx num_layers",
    0: "pad_token_id",
    None: "bos_token_id eos_token_id",
}

_FAMILY_SETTINGS = {
    "beam": {"mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "dots3_note_text": {"per_layer_config": {1: {"kv_lora_rank": 16, "head_dim": 24}}},
    "dots1": {"n_shared_experts": 1},
    "flint": {"mlp_only_layers": [0]},
    "gemma4_text": {"enable_moe_block": True},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": [0]},
    "longcat_flash": {"head_dim": 8},
    "qwen4_exp_text": {
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
        "indexer_head_dim": 16,
        "indexer_kv_heads": 1,
        "indexer_n_heads": 2,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(family, **overrides):
    config_class = transformers.CONFIG_MAPPING[family]
    known = {field.name for field in dataclasses.fields(config_class)}
    settings = {name: value for value, names in _SETTINGS.items() for name in names.split() if name in known}
    if "kv_lora_rank" in known:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
        settings.pop("head_dim", None)
    # One layer of each kind that the full-size model has.
    kinds = list(dict.fromkeys(getattr(config_class(), "layer_types", None) or ()))
    if len(kinds) > 1 and "layer_types" in known:
        settings |= {"layer_types": kinds, "num_hidden_layers": len(kinds)}
    return config_class(**settings | _FAMILY_SETTINGS.get(family, {}) | overrides)


def tiny_model(family, model_class=None, **overrides):
    """Every weight is random, biases and norms too, and large enough for a mistake to show in the logits."""
    config = tiny_config(family, **overrides)
    torch.manual_seed(0)
    model = (model_class or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])(config).eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if not tensor.is_floating_point():
                continue
            if sum(size > 1 for size in tensor.shape) >= 2:
                tensor.normal_(std=0.12)
            elif "bias" in name or name in dict(model.named_parameters()):
                tensor.add_(torch.randn_like(tensor), alpha=0.1)
    return model


def save_byte_tokenizer(folder):
    """It has a start token and a token for each byte. Returns their number."""
    alphabet = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)
    return len(alphabet)


def with_our_attention(path, options=None):
    """A session as `moespec generate` has it, but with the cache of the graph in the file."""
    return moespec.session(with_own_attention(onnx.load(path), (), "float32"), options)


def compare(model, session):
    """The largest error of the logits, as a share of the largest logit, in each way of running."""
    return {
        "prefill": max(_error(model, session, [0], steps) for steps in ([1], [150])),
        "padded batch": _error(model, session, [0, 5, 12], [13]),
        "cached decode": _error(model, session, [3, 0], [9, 1, 1, 1, 1]),
    }


def _error(model, session, padding, steps):
    """Both sides keep their own cache, fed as any ONNX decoder is."""
    ids = np.random.default_rng(sum(steps)).integers(1, VOCABULARY, (len(padding), sum(steps)))
    mask = (np.arange(sum(steps)) >= np.array(padding)[:, None]).astype(np.int64)
    positions = np.maximum(mask.cumsum(1) - 1, 0)
    past = {
        state.name: np.zeros(
            [len(ids), *(n if isinstance(n, int) else 0 for n in state.shape[1:])], np.float32
        )
        for state in session.get_inputs()
        if state.name.startswith("past_key_values.")
    }
    cache, errors = None, []
    for end, length in zip(np.cumsum(steps), steps, strict=True):
        new = slice(end - length, end)
        feeds = {"input_ids": ids[:, new], "attention_mask": mask[:, :end], "position_ids": positions[:, new]}
        got, *present = session.run(
            ["logits", *(name.replace("past_key_values", "present") for name in past)], feeds | past
        )
        past = dict(zip(past, present, strict=True))
        with torch.no_grad():
            output = model(**{k: torch.tensor(v) for k, v in feeds.items()}, cache=cache, use_cache=True)
        cache, real = output.cache, mask[:, new] == 1
        expected = output.logits.float().numpy()[real]
        errors.append(np.abs(got[real] - expected).max() / np.abs(expected).max())
    return float(np.max(errors))
