"""Export distilgpt2 and Whisper-tiny's encoder, unoptimized, into the model cache.

Needs torch and transformers. Usage: python benchmarks/export_torch.py
"""

import torch
import transformers

from real_models import CACHE


class Logits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits


def export(name, module, args, dynamic_shapes):
    options = {"dynamo": True, "optimize": False, "dynamic_shapes": dynamic_shapes}
    torch.onnx.export(module.eval(), args, **options).save(CACHE / f"{name}.onnx")


if __name__ == "__main__":
    CACHE.mkdir(parents=True, exist_ok=True)
    ids = torch.ones(2, 9, dtype=torch.int64)
    export("distilgpt2", Logits(), (ids, ids.clone()), ({0: "B", 1: "T"}, {0: "B", 1: "T"}))
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    export("whisper_encoder", encoder, (torch.zeros(2, 80, 3000),), ({0: "B"},))
