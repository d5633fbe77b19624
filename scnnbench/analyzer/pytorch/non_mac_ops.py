"""The torch operators that are known to have no MACs, by operator kind.

View and pointwise operators need no entry, because torch tags them. Composite operators need none,
because the recorder decomposes them.
"""

import re
from typing import Any

import torch

# Regular expressions that match a whole name, without its leading and trailing underscores.
_PATTERNS = {
    "norm": """
        (native_|cudnn_|miopen_|quantized_|fused_)?(batch|layer|group|instance|rms)_norm(.d)?(_relu)?
        (native_)?batch_norm_(legit|no_update|with_update|elemt|stats|update_stats|gather_stats).*
        weight_norm_interface renorm embedding_renorm
    """,
    "activation": """
        relu6? leaky_relu p?relu(_kernel)? rrelu_with_noise.* [cgs]?elu silu mish glu sigmoid tanh
        hard(tanh|swish|sigmoid|shrink) soft(plus|shrink) threshold log_sigmoid_forward
        (log_|safe_|masked_)?softmax
    """,
    "pool": "(mkldnn_)?(adaptive_|fractional_)(avg|max)_pool.d (mkldnn_)?max_pool.d max_unpool.d",
    "reduce": """
        (nan)?(sum|mean|median) prod (arg|a|amin)?(max|min) all any is_(all|any)_true allclose equal
        (std|var)(_mean)? (native_|linalg_vector_)?norm linalg__powsum dist logsumexp mode kthvalue
        count_nonzero cum(sum|prod|max|min)(_helper)? logcumsumexp sort topk trace unique.* isin
        bincount hist(c|ogram.*) bucketize searchsorted nonzero(_static)? segment_reduce
        .*_loss(2d)?(_forward)? binary_cross_entropy.* embedding_bag(_forward_only)?
        embedding_bag_(byte|[24]bit)(_rowwise_offsets)?
    """,
    "elementwise": """
        (add|mul)(_scalar)?(_relu)? abs clamp rsub floor_divide eq ne [gl][et] gcd lcm copysign
        xlogy heaviside i?[lr]shift i?(and|or|xor) complex polar masked_fill special_.* where
        upsample_.* grid_sampler_.* affine_grid_generator col2im linalg_cross
        sub div remainder isinf isnan bitwise_.* masked_scale cudnn_(grid_sampler|affine_grid_.*)
        (de)?quantize(_per_.*)? fake_quantize_.* fused_moving_avg_obs_fq_helper.* choose_qparams.*
        (native_|fused_)?dropout transform_bias_rescale_qkv (index|scatter)_(add|reduce)
    """,
    "lookup": """
        embedding(_byte|_4bit)? (unsafe_)?(masked_)?index index_select gather take masked_select
    """,
    "copy": """
        clone copy(_from)? to_copy .*_copy cat(_relu)? stack chunk_cat repeat(_interleave)? flip
        roll rot90 (constant_pad_nd|(reflection|replication)_pad.d) pixel_(un)?shuffle
        channel_shuffle im2col tri[lu](_indices)? diag_embed block_diag (.*_)?scatter put index_fill
        (unsafe_)?index_put(_impl)? (new_)?(zeros|ones|full)(_like)? efficientzerotensor fill zero
        eye a?range (lin|log)space scalar_tensor .*_window fft_r?fftfreq
        rand(n|int|om|perm)?(_like)? (log_)?normal(_functional)? uniform bernoulli exponential
        multinomial poisson cauchy geometric binomial standard_gamma sample_dirichlet
        pack_padded_sequence int_repr make_per_.*_quantized_tensor
        to_(dense|mkldnn|sparse.*|padded_tensor) coalesced? sparse_(coo|compressed)_tensor.*
        nested_tensor_from_.* nested_from_padded pin_memory lazy_clone one_hot conj_physical
        philox_.* convert_weight_to_int4pack.* dyn_quant_pack_4bit_weight
        (linear|conv(_transpose)?.d)_(un|pre)pack.* mkldnn_(reshape|transpose|reorder.*)
    """,
    "view": """
        unsafe_view unsafe_split.* (new_)?empty.* resize(_as)? set lift local_scalar_dense is_.*
        q_.* qscheme (functional_)?(assert|sym_constrain)_.* has_same_storage_numel
        (dense|sparse)_dim nnz print record_stream cudnn_rnn_flatten_weight fused_sdp_choice sym_.*
        nested_get_.* numel dim size stride storage_offset linalg_check_errors
    """,
}
_KIND_REGEXES = {
    kind: re.compile("|".join(patterns.split())) for kind, patterns in _PATTERNS.items()
}


def get_non_mac_kind(op: Any) -> str | None:
    """Return the kind of `op` if it is known to have no MACs, and None otherwise."""
    namespace, _, name = op._schema.name.partition("::")
    if namespace in ("prim", "profiler"):
        return "view"
    if namespace == "torchvision":
        return "reduce" if name == "nms" else "pool" if "roi_" in name else None
    if namespace not in ("aten", "prims", "quantized", "quantized_decomposed"):
        return None
    if op.is_view or torch.Tag.inplace_view in op.tags:
        return "view"
    matching_kinds = (
        kind for kind, regex in _KIND_REGEXES.items() if regex.fullmatch(name.strip("_"))
    )
    return next(matching_kinds, "elementwise" if torch.Tag.pointwise in op.tags else None)
