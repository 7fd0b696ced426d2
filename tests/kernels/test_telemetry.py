import os
import subprocess
import sys


def test_onnxruntime_keeps_no_identifier_and_no_events_for_microsoft(tmp_path):
    """Its telemetry begins by writing both under the user's cache folder."""
    program = """
import os, moespec
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
import numpy as np
moespec.session(moespec.make_model("TopKRouter", {"logits": np.ones((1, 4), np.float32)}, {"k": 2}))
"""
    variables = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    variables["XDG_CACHE_HOME"] = str(tmp_path)
    subprocess.run([sys.executable, "-c", program], env=variables, check=True)
    assert not list(tmp_path.iterdir())
