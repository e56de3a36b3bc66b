"""A transformers model's FLOPs, from its layers' widths. Sharding and quantising leave those whole."""

import math
from typing import Any

from torch import nn

from cofcallbacks.counting.formula import Formula

# These see one token of each sequence.
_POOLED = ("pooler", "pre_classifier", "sequence_summary")
# Their modules run each layer once on every token. Another's forward may run two towers, or one of them twice.
_LIBRARIES = ("transformers.", "torch.", "peft.", "accelerate.", "liger_kernel.")
# A test holds each against torch's counter. Others may look as plain, yet skip or repeat layers, or attend sparsely.
CHECKED = """
    apertus arcee bert biogpt bloom camembert codegen cohere cohere2 distilbert electra ernie ernie4_5 eurobert exaone4
    falcon gemma gemma2 gemma3_text glm glm4 gpt2 gpt_bigcode gpt_neo gpt_neox gptj granite llama megatron-bert
    ministral3 mistral modernbert mpnet mpt olmo olmo2 olmo3 opt phi phi3 qwen2 qwen3 roberta roformer seed_oss smollm3
    stablelm starcoder2 xglm xlm-roberta
""".split()  # noqa: SIM905


def _weights(module: Any) -> int | None:
    """How many weights each token is multiplied with, if this is a linear layer."""
    if type(module).__name__ == "Conv1D":  # GPT-2's.
        return int(
            module.nf * (getattr(module, "nx", None) or getattr(module.weight, "ds_shape", module.weight.shape)[0])
        )
    is_leaf = next(module.children(), None) is None or isinstance(module, nn.Linear)  # An adapter repeats its layer's.
    if is_leaf and hasattr(module, "in_features") and hasattr(module, "out_features"):
        return int(module.in_features * module.out_features)
    return None


def _is_trained(module: nn.Module) -> bool:
    return bool(getattr(getattr(module, "weight", None), "requires_grad", False))


def _asks_for_a_gradient(module: nn.Module) -> bool:
    """For gradient checkpointing, transformers and peft hook a frozen embedding, so that backward reaches it."""
    names = (getattr(hook, "__name__", "") for hook in module._forward_hooks.values())
    return any(name.startswith("make_inputs_require_grad") for name in names)


def _idle_layers(model: nn.Module) -> set[nn.Module]:
    """Of the adapters that are loaded and not active, such as a reference copy."""
    idle: set[nn.Module] = set()
    for module in model.modules():
        for holder in ("lora_A", "lora_B", "modules_to_save"):
            if isinstance(by_adapter := getattr(module, holder, None), nn.ModuleDict):
                active = getattr(module, "active_adapters", by_adapter)
                idle.update(part for name, each in by_adapter.items() if name not in active for part in each.modules())
    return idle


def _why_unknown(model: Any) -> str | None:
    config = getattr(model, "config", None)
    if getattr(config, "model_type", None) not in CHECKED:
        return f"there is no formula for the FLOPs of {getattr(config, 'model_type', None) or type(model).__name__}"
    if getattr(config, "add_cross_attention", False) or getattr(model, "main_input_name", None) != "input_ids":
        return "the model reads more than one text"
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or getattr(adapter, "use_dora", False):
            return "the model has adapters other than plain LoRA"
    for module in model.modules():
        home = getattr(type(module).forward, "__module__", None) or ""
        if next(module.children(), None) is not None and not home.startswith(_LIBRARIES):
            return f"{type(module).__name__} has its own forward, which may not run each layer once on every token"
        if _weights(module) is None and not isinstance(module, nn.Embedding):
            shapes = (getattr(weight, "ds_shape", weight.shape) for weight in module.parameters(recurse=False))
            if any(sum(size > 1 for size in shape) > 1 for shape in shapes):
                return f"the model has a {type(module).__name__}, whose FLOPs are not known"
    return None


def estimate(model: Any) -> Formula | str:
    """For one forward and one backward pass, as torch's counter counts them with eager attention."""
    if reason := _why_unknown(model):
        return reason
    config = model.config
    layers, heads, width = config.num_hidden_layers, config.num_attention_heads, config.hidden_size
    stacks = [each for each in model.modules() if isinstance(each, nn.ModuleList) and len(each) == layers]
    if not stacks:
        return "the model's layers are not one stack"
    blocks, kinds = set(stacks[0]), set(map(type, model.modules()))
    classifies = any("SequenceClassification" in base.__name__ for kind in kinds for base in kind.__mro__)
    pooled = (*_POOLED, "classifier") if classifies else _POOLED

    # Modules are listed in about the order in which they run. Backward goes no further than the first trained one.
    per_token, attention_passes, has_gradient, idle = 0, 0, False, _idle_layers(model)
    for name, module in model.named_modules():
        path = name.split(".")
        # peft runs a copy instead of the original module.
        if module in idle or "original_module" in path or any(part in path for part in pooled):
            continue
        if module in blocks:
            attention_passes += 3 if has_gradient or any(map(_is_trained, module.modules())) else 1
        is_trained = _is_trained(module)
        per_token += 2 * (_weights(module) or 0) * (1 + has_gradient + is_trained)
        has_gradient |= is_trained or _asks_for_a_gradient(module)

    head = getattr(config, "head_dim", None) or width // heads
    kernel = str(getattr(config, "_attn_implementation", None) or "eager")
    unpacks = kernel not in ("eager", "sdpa")
    if unpacks and config.model_type == "modernbert":
        return f"with {kernel}, ModernBERT may leave the padding out"
    slides = unpacks and getattr(config, "use_sliding_window", True) and getattr(config, "sliding_window", None)
    per_pair = 4 * heads * head * attention_passes
    return Formula("padded_tokens", per_token, "the model's layers", per_pair, unpacks, slides or math.inf)
