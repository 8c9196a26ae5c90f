"""Export three public models for plan_accuracy.py. Needs torch, transformers and onnxscript."""

import torch
import transformers

from real_models import CACHE

FREE = torch.export.Dim.DYNAMIC


class Head(torch.nn.Module):
    """A model with one input and its first output."""

    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x):
        return self.model(x, **self.options)[0]


def export(name, model, example, dims):
    torch.onnx.export(model.eval(), (example,), CACHE / f"{name}.onnx", dynamic_shapes=(dims,))


if __name__ == "__main__":
    torch.set_num_threads(1)
    CACHE.mkdir(parents=True, exist_ok=True)
    resnet = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    export("resnet50", Head(resnet), torch.zeros(2, 3, 224, 224), {0: FREE})
    gpt = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokens = torch.zeros(2, 16, dtype=torch.int64)
    export("distilgpt2", Head(gpt, use_cache=False), tokens, {0: FREE, 1: FREE})
    whisper = transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder
    export("whisper_encoder", Head(whisper), torch.zeros(2, 80, 3000), {0: FREE})
