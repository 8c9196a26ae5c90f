"""Export public models into the model cache, for shapes.py and plan_accuracy.py.

Needs torch and transformers. Usage: python benchmarks/export_torch.py [NAME...]
"""

import sys

import torch
import transformers as hf

from real_models import CACHE

IDS, BY_TOKEN = torch.ones(2, 9, dtype=torch.int64), {0: "B", 1: "T"}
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


# Each gives the module, example inputs, their dynamic dims, and whether the exporter optimizes.
EXPORTS = {
    "distilgpt2": lambda: (
        FirstOutput(pretrained("distilbert/distilgpt2", hf.AutoModelForCausalLM), use_cache=False),
        (IDS, IDS.clone()),
        (BY_TOKEN, BY_TOKEN),
        False,
    ),
    "whisper_encoder": lambda: (
        FirstOutput(pretrained("openai/whisper-tiny").encoder),
        (torch.zeros(2, 80, 3000),),
        ({0: "B"},),
        False,
    ),
    "resnet50": lambda: (
        FirstOutput(pretrained("microsoft/resnet-50", hf.AutoModelForImageClassification)),
        (IMAGES,),
        ({0: "B"},),
        True,
    ),
    "dinov2": lambda: (
        FirstOutput(pretrained("facebook/dinov2-small")),
        (IMAGES,),
        ({0: "B"},),
        True,
    ),
    "wav2vec2": lambda: (
        FirstOutput(pretrained("facebook/wav2vec2-base-960h", hf.AutoModelForCTC)),
        (torch.zeros(2, 16000),),
        ({0: "B", 1: "N"},),
        True,
    ),
    "t5_encoder": lambda: (
        FirstOutput(pretrained("google-t5/t5-small", hf.T5EncoderModel, **EAGER)),
        (IDS, IDS.clone()),
        (BY_TOKEN, BY_TOKEN),
        True,
    ),
}

if __name__ == "__main__":
    CACHE.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[1:] or EXPORTS:
        module, args, dims, optimize = EXPORTS[name]()
        options = {"dynamo": True, "optimize": optimize, "dynamic_shapes": dims}
        torch.onnx.export(module.eval(), args, **options).save(CACHE / f"{name}.onnx")
