"""Holding the exporter's reading of a float checkpoint against transformers' own."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from moespec.exporter import pipeline
from moespec.exporter.room import Room


def opened(source, trust_remote_code=False, tell=print):
    """The model as an export sees it, and the notes for its report."""
    room, notes = Room(Path.cwd()), []
    return pipeline._load(str(source), False, trust_remote_code, notes, room, tell)[0], notes


def assert_reads_as_transformers(folder, model_class=AutoModelForCausalLM, **trust):
    """Every parameter, tie and buffer. A matrix is read whole, in runs, and expert by expert."""
    (ours, notes), theirs = opened(folder, **trust), model_class.from_pretrained(folder, **trust)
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
    return notes
