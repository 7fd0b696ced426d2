"""Folders that onnxruntime-genai's own builder writes."""

import contextlib
import io
import logging
import os
import tempfile

import transformers
from tokenizers import Tokenizer, models

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def build(model, folder, precision, provider="cpu", *options):
    from onnxruntime_genai.models import builder

    tokens = Tokenizer(models.BPE({str(token): token for token in range(model.config.vocab_size)}, []))
    logging.getLogger("onnxruntime.quantization.matmul_nbits_quantizer").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        model.save_pretrained(scratch)
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokens).save_pretrained(scratch)
        arguments = ("", scratch, str(folder), precision, provider, os.path.join(scratch, "cache"))
        builder.create_model(
            *arguments, **builder.parse_extra_options(*arguments, ["hf_token=false", *options])
        )
    return folder
