"""Holding the exporter's reading of a float checkpoint against transformers' own."""

import torch
from transformers import AutoModelForCausalLM

from moespec.exporter import loading


def opened(folder, notes=None, trust_remote_code=False):
    outline = loading.load_outline(str(folder), trust_remote_code)
    return loading.load_weights(str(folder), outline, None, [] if notes is None else notes, print)


def assert_reads_as_transformers(folder, model_class=AutoModelForCausalLM, **trust):
    """Every parameter, tie and buffer. A matrix is read whole, in runs, and expert by expert."""
    ours, theirs = opened(folder, **trust), model_class.from_pretrained(folder, **trust)
    assert type(ours.model) is type(theirs)
    assert ours.model.generation_config.to_dict() == theirs.generation_config.to_dict()
    tensors = dict([*ours.model.named_parameters(), *ours.model.named_buffers()])
    expected = dict([*theirs.named_parameters(), *theirs.named_buffers()])
    assert tensors.keys() == expected.keys()
    for name, values in expected.items():
        readings = [tensors[name]]
        if (matrix := ours.matrices.get(name)) is not None:
            readings = [matrix.read(), torch.cat(list(matrix.runs())).reshape(matrix.shape)]
            readings.append(torch.cat([matrix.read(slice(0, 1)), matrix.read(slice(1, len(matrix)))]))
            if matrix.ndim == 3:
                readings.append(torch.stack([expert.mT.read().mT for expert in matrix]))
        for reading in readings:
            torch.testing.assert_close(reading, values.detach(), rtol=0, atol=0, check_dtype=False, msg=name)
    return ours
