"""Stands in for the series' edits to torchgen, by adjusting what it reads and what it writes."""

import re


def native_functions(text: str) -> str:
    """Renames grad_input_mask: stock's torchgen gives no formulas to an operator that has one."""
    return text.replace("bool[4] grad_input_mask, bool is_causal", "bool[4] wanted, bool is_causal")


def autograd_kernels(text: str) -> str:
    """Drops the checks against undefined Tensors, which attention's backward is given."""
    return re.sub(r"unpack\((attn_bias|cum_seq_\w+|philox_\w+), .*\)", r"\1", text)
