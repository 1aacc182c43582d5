"""Downloads a model from the Hugging Face Hub, and reads the config files beside its weights."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from imagenet18.errors import Error, UsageError, suggest
from imagenet18.text import warn
from training.data.names import is_imagenet
from training.errors import needing

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_CONFIG, _PREPROCESSOR = "config.json", "preprocessor_config.json"
_VIT_WIDTHS = {192: "tiny", 384: "small", 768: "base", 1024: "large", 1280: "huge"}


def download(name: str) -> Path:
    """Returns the path of the weights in the Hub's cache. `name` is OWNER/MODEL, or timm's."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    def fetch(file: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(repository, file))
        except errors.RemoteEntryNotFoundError:
            return None

    repository = _repository(name)
    try:
        config = fetch(_CONFIG)
        if config and "model_type" in (settings := _read_json(config)):
            _transformers_arch(settings, repository)  # refuses before a large download
            fetch(_PREPROCESSOR)
        weights = next(filter(None, map(fetch, WEIGHT_FILES)), None)
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise UsageError(
            f"there is no file or run named {name}, and the Hugging Face Hub does not give "
            f"{repository}: {str(error).splitlines()[0]}",
            "check the name; for a private or gated model, set HF_TOKEN",
        ) from error
    except OSError as error:
        raise Error(
            f"{repository} cannot be downloaded from the Hugging Face Hub: {error}",
            "try again, or download it elsewhere and give its folder",
        ) from error
    if not weights:
        problem = f"{repository} has no {' or '.join(WEIGHT_FILES)}"
        raise UsageError(problem, "download its weights, and give the file")
    return weights


def read_config(weights: Path) -> dict[str, Any]:
    """Returns what timm's or Transformers' config says, under a checkpoint's keys."""
    config = _read_json(weights.with_name(_CONFIG)) if weights.name in WEIGHT_FILES else {}
    if "architecture" in config:
        inputs = config.get("pretrained_cfg", config)
        if config.get("model_args"):
            warn(
                f"Warning: the model_args beside {weights} are not applied: {config['model_args']}"
            )
        name = ".".join(filter(None, [config["architecture"], inputs.get("tag")]))
        found = {"mean": inputs.get("mean"), "std": inputs.get("std"), "hints": [name]}
        found["input_size"] = inputs.get("input_size", [None])[-1]
        labels = config.get("label_names")
    elif "model_type" in config:
        inputs = _read_json(weights.with_name(_PREPROCESSOR))
        found = {"mean": inputs.get("image_mean"), "std": inputs.get("image_std")}
        found["hints"] = [_transformers_arch(config, str(weights))]
        found["input_size"] = config.get("image_size")
        numbered = config.get("id2label", {})
        labels = [numbered[key] for key in sorted(numbered, key=int)]
    else:
        return {}
    # ImageNet's classes go by WordNet id here, and some of their English names occur twice.
    if isinstance(labels, list) and not is_imagenet(labels):
        found["classes"] = labels
    return {key: value for key, value in found.items() if value}


def _repository(name: str) -> str:
    name = re.sub(r"^(hf[-_]hub:|timm:)", "", name)
    if "/" in name:
        return name
    if "." not in name:  # timm knows which weights are a model's default
        with needing("timm"):
            import timm

        if name not in timm.list_models(pretrained=False):
            problem = f"there is no file, run or timm model named {name!r}"
            fix = "give a path, a run, OWNER/MODEL on the Hugging Face Hub, or timm's name"
            near = suggest(name, timm.list_models(), otherwise="")
            raise UsageError(problem, f"{fix}; {near}" if near else fix)
        if (default := timm.get_pretrained_cfg(name)) and default.hf_hub_id:
            return default.hf_hub_id
    return f"timm/{name}"


def _transformers_arch(config: dict[str, Any], origin: str) -> str:
    """Returns the name of the same model in torchvision or timm."""
    kind = config["model_type"]
    stock = not (config.get("downsample_in_first_stage") or config.get("downsample_in_bottleneck"))
    with suppress(KeyError):
        if kind == "resnet" and stock:
            per_block = 2 if config.get("layer_type") == "basic" else 3
            return f"resnet{per_block * sum(config['depths']) + 2}"
        if kind == "vit":
            width = _VIT_WIDTHS[config["hidden_size"]]
            return f"vit_{width}_patch{config['patch_size']}_{config['image_size']}"
    raise UsageError(
        f"{origin} is a Transformers model of type {kind}, and only its stock ResNets and ViTs "
        "are read",
        "give timm's copy of the model, such as timm/resnet50.a1_in1k",
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is damaged: {error}", "download it again") from error
