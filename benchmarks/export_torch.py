"""Export public models into the model cache, for shapes.py and plan_accuracy.py.

Needs torch and transformers. Usage: python benchmarks/export_torch.py [NAME...]
"""

import sys
from typing import NamedTuple

import torch
import transformers as hf

from real_models import CACHE

IDS = torch.ones(2, 9, dtype=torch.int64)
BY_TOKEN = {0: "B", 1: "T"}
EAGER = {"attn_implementation": "eager"}  # the default does not export for T5
IMAGES = torch.zeros(2, 3, 224, 224)


class FirstOutput(torch.nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x, attention_mask=None):
        masks = {} if attention_mask is None else {"attention_mask": attention_mask}
        return self.model(x, **masks, **self.options)[0]


def pretrained(repository, kind=hf.AutoModel, **options):
    return kind.from_pretrained(repository, **options)


class Export(NamedTuple):
    module: torch.nn.Module
    example_inputs: tuple
    dynamic_dims: tuple
    optimize: bool


# Functions, so that only the models asked for are downloaded.
EXPORTS = {
    "distilgpt2": lambda: Export(
        FirstOutput(pretrained("distilbert/distilgpt2", hf.AutoModelForCausalLM), use_cache=False),
        (IDS, IDS.clone()),
        (BY_TOKEN, BY_TOKEN),
        optimize=False,
    ),
    "whisper_encoder": lambda: Export(
        FirstOutput(pretrained("openai/whisper-tiny").encoder),
        (torch.zeros(2, 80, 3000),),
        ({0: "B"},),
        optimize=False,
    ),
    "resnet50": lambda: Export(
        FirstOutput(pretrained("microsoft/resnet-50", hf.AutoModelForImageClassification)),
        (IMAGES,),
        ({0: "B"},),
        optimize=True,
    ),
    "dinov2": lambda: Export(
        FirstOutput(pretrained("facebook/dinov2-small")),
        (IMAGES,),
        ({0: "B"},),
        optimize=True,
    ),
    "wav2vec2": lambda: Export(
        FirstOutput(pretrained("facebook/wav2vec2-base-960h", hf.AutoModelForCTC)),
        (torch.zeros(2, 16000),),
        ({0: "B", 1: "N"},),
        optimize=True,
    ),
    "t5_encoder": lambda: Export(
        FirstOutput(pretrained("google-t5/t5-small", hf.T5EncoderModel, **EAGER)),
        (IDS, IDS.clone()),
        (BY_TOKEN, BY_TOKEN),
        optimize=True,
    ),
}

if __name__ == "__main__":
    CACHE.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[1:] or EXPORTS:
        export = EXPORTS[name]()
        program = torch.onnx.export(
            export.module.eval(),
            export.example_inputs,
            dynamo=True,
            optimize=export.optimize,
            dynamic_shapes=export.dynamic_dims,
        )
        program.save(CACHE / f"{name}.onnx")
