"""Does a Whisper folder, rewritten in one command, generate the same tokens in Optimum?

    optimum-cli export onnx --model openai/whisper-tiny build/whisper-tiny
    python benchmarks/optimum_folder.py build/whisper-tiny [--python PYTHON] [FLAGS OF REWRITE]

PYTHON is an interpreter that has `optimum[onnxruntime]`, if this one does not.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile

_GENERATE = """
import json, sys
import numpy as np
from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
from transformers import WhisperFeatureExtractor

seconds = np.arange(48_000) / 16_000
sounds = [np.sin(600 * seconds * (1 + seconds)), np.random.default_rng(0).normal(size=48_000)]
for folder in sys.argv[1:]:
    extract = WhisperFeatureExtractor.from_pretrained(folder)
    features = extract(sounds, sampling_rate=16_000, return_tensors="pt").input_features
    model = ORTModelForSpeechSeq2Seq.from_pretrained(folder)
    print(json.dumps(model.generate(features, min_new_tokens=24, max_new_tokens=24).tolist()))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--python", default=sys.executable)
    args, flags = parser.parse_known_args()
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryDirectory() as output:
        rewrite = [sys.executable, "-m", "onnx_preflight", "rewrite", args.folder, "-o", output]
        subprocess.run([*rewrite, *flags], check=True)
        generate = [args.python, "-c", _GENERATE, args.folder, output]
        printed = subprocess.check_output(generate, env=os.environ | offline, text=True)
    before, after = map(json.loads, printed.splitlines()[-2:])
    verdict = "the same" if before == after else f"different:\n{before}\n{after}"
    print(f"{sum(map(len, before))} tokens in {len(before)} sequences: {verdict}")
    return int(before != after)


if __name__ == "__main__":
    sys.exit(main())
