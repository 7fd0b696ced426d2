"""An export in real onnxruntime-genai, against torch."""

import json
import os

import numpy as np
import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def generator(folder, overlay=None, **search):
    import onnxruntime_genai as og

    config = og.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}))
    config.overlay(json.dumps(overlay or {}))
    model = og.Model(config)
    parameters = og.GeneratorParams(model)
    parameters.set_search_options(**search)
    return og.Generator(model, parameters)


def genai_error(model, folder):
    """The largest error of the logits, as a share of the largest logit.

    One run is a batch, which genai pads on the right. The other is one sequence that gets a second turn.
    """
    pad = json.loads((folder / "genai_config.json").read_text())["model"]["pad_token_id"]
    tokens, errors = [token for token in range(1, 30) if token != pad], []

    def compare(run, rows):
        for row, got in zip(rows, run.get_logits(), strict=True):
            with torch.no_grad():
                expected = model(torch.tensor([row]), use_cache=False).logits[0, -1].numpy()
            errors.append(np.abs(got[-1] - expected).max() / np.abs(expected).max())

    for rows in ([tokens[:12], tokens[12:15]], [tokens[15:24]]):
        # With min_length, no row ends early.
        run = generator(folder, batch_size=len(rows), min_length=20, max_length=20, do_sample=False)
        run.append_tokens(np.int32([row + [pad] * (len(rows[0]) - len(row)) for row in rows]))
        for _ in range(2):
            run.generate_next_token()
            for row, token in zip(rows, run.get_next_tokens().tolist(), strict=True):
                row.append(token)
            compare(run, rows)
    run.append_tokens(tokens[:4])
    compare(run, [rows[0] + tokens[:4]])
    return float(np.max(errors))
