"""Shows what `eval` found."""

from typing import Any

from imagenet18.formats.events import describe_sharpness
from imagenet18.text import percent, print_table, say


def print_scores(scores: dict[str, Any]) -> None:
    protocol = scores["validation"]
    shape = f"rectangles in groups of {protocol['batch']}" if protocol["rect"] else "squares"
    if protocol["flip"]:
        shape += ", and their mirror images"
    say(f"top-1 {percent(scores['top1'])} ({scores['top1_hits']:,} of {scores['images']:,})")
    say(f"top-5 {percent(scores['top5'])} ({scores['top5_hits']:,} of {scores['images']:,})")
    say(f"Short side {protocol['short_side']}, central {protocol['size']} px {shape}, fp32")
    if "sharpness" in scores:
        say(describe_sharpness(scores))


def print_by_class(scores: dict[str, Any]) -> None:
    rows = [
        (
            each["class"],
            each["images"],
            each["top1_hits"],
            percent(100 * each["top1_hits"] / each["images"]),
        )
        for each in scores["per_class"]
    ]
    print_table(["class", ">images", ">hits", ">top-1"], rows)
    say()
    if confusions := [(c["class"], c["predicted"], c["images"]) for c in scores["confusions"]]:
        print_table(["class", "taken for", ">images"], confusions)
        say()
