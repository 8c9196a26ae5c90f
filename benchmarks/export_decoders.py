"""Export tiny decoders with random weights into the model cache, for verify_mutants.py.

Needs torch, transformers and optimum-onnx.
"""

import shutil
import tempfile
from pathlib import Path

import torch
import transformers as hf
from optimum.exporters.onnx import onnx_export_from_model

from real_models import CACHE


def llama(layers):
    config = hf.LlamaConfig(
        vocab_size=300,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return hf.LlamaForCausalLM(config).eval()


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=300, n_embd=32, n_layer=2, n_head=4)).eval()


class OneLayerStep(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = llama(1)

    def forward(self, input_ids, attention_mask, past_key, past_value):
        cache = hf.DynamicCache()
        cache.update(past_key, past_value, 0)
        logits = self.model(input_ids, attention_mask, past_key_values=cache).logits
        return logits, cache.layers[0].keys, cache.layers[0].values


def with_optimum(name, model):
    with tempfile.TemporaryDirectory() as folder:
        onnx_export_from_model(model, folder, task="text-generation-with-past", do_validation=False)
        shutil.copy(Path(folder) / "model.onnx", CACHE / f"{name}.onnx")


def with_dynamo(name):
    ids, mask = torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 8, dtype=torch.int64)
    free = torch.export.Dim.DYNAMIC
    tokens, cache = {0: free, 1: free}, {0: free, 2: free}
    torch.onnx.export(
        OneLayerStep().eval(),
        (ids, mask, torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)),
        CACHE / f"{name}.onnx",
        dynamo=True,
        external_data=False,
        dynamic_shapes=(tokens, tokens, cache, cache),
    )


if __name__ == "__main__":
    CACHE.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    with_optimum("tiny_llama", llama(2))
    with_optimum("tiny_gpt2", gpt2())
    with_dynamo("tiny_llama_dynamo")
