"""The ONNX operators that are known to have no MACs, and the indices of their weight inputs."""

from scnnbench.analyzer.onnx.values import RUNTIME_DOMAINS, Node

_NAMES_BY_KIND = {
    "norm": """
        BatchNormalization InstanceNormalization LayerNormalization GroupNormalization GroupNorm LRN
        RMSNormalization LpNormalization MeanVarianceNormalization SimplifiedLayerNormalization
        SkipLayerNormalization SkipSimplifiedLayerNormalization SkipGroupNorm GatedRMSNorm
        BranchwiseRMSNorm
    """,
    "activation": """
        Relu LeakyRelu PRelu Elu Selu Celu Gelu Mish Swish Sigmoid HardSigmoid HardSwish Tanh Clip
        Softplus Softsign Shrink ThresholdedRelu Softmax LogSoftmax Hardmax FastGelu QuickGelu
        BiasGelu BiasSoftmax BiasSplitGelu QLinearSigmoid QLinearLeakyRelu QLinearSoftmax
        SwiGLU GeGLU ScaledSiLU ScaledTanh ParametricSoftplus LinearAttentionGate
    """,
    "pool": """
        MaxPool AveragePool LpPool GlobalAveragePool GlobalMaxPool GlobalLpPool MaxUnpool MaxRoiPool
        RoiAlign NhwcMaxPool QLinearAveragePool QLinearGlobalAveragePool MaxpoolWithMask
        CropAndResize
    """,
    "reduce": """
        ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
        ReduceSum ReduceSumSquare ArgMax ArgMin CumSum CumProd LogCumSumExp TopK Unique NonZero
        NonMaxSuppression NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss QLinearReduceMean
    """,
    "elementwise": """
        Add Sub Mul Div Mod Pow Neg Abs Sign Sqrt Reciprocal Exp Expm1 Log Log1p Erf Floor Ceil
        Round Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Min Max Sum Mean Where And Or
        Xor Not Equal Greater GreaterOrEqual Less LessOrEqual IsInf IsNaN BitShift BitwiseAnd
        BitwiseNot BitwiseOr BitwiseXor QuantizeLinear DequantizeLinear DynamicQuantizeLinear Resize
        Upsample GridSample AffineGrid Col2Im RotaryEmbedding BiasAdd BiasDropout QLinearAdd
        QLinearMul ImageScaler Scale Affine QLinearWhere MulInteger MRotaryEmbedding Pack Unpack
        DequantizePacked
    """,
    "lookup": """
        Gather GatherElements GatherND Compress GatherBlockQuantized EmbedLayerNormalization
        QEmbedLayerNormalization TorchEmbedding
    """,
    "copy": """
        Cast CastLike Concat Split Slice Pad Tile Expand Transpose Trilu DepthToSpace SpaceToDepth
        Scatter ScatterElements ScatterND TensorScatter ReverseSequence CenterCropPad OneHot EyeLike
        ConstantOfShape Range RandomNormal RandomNormalLike RandomUniform RandomUniformLike
        Bernoulli Multinomial BlackmanWindow HammingWindow HannWindow MelWeightMatrix
        SplitToSequence ConcatFromSequence QLinearConcat ReorderInput ReorderOutput MemcpyFromHost
        MemcpyToHost Crop DynamicSlice UnfoldTensor
    """,
    "view": """
        Identity Dropout Reshape Flatten Squeeze Unsqueeze Shape Size Constant BitCast SequenceAt
        SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength Optional
        OptionalGetElement OptionalHasElement ExpandDims
    """,
}
_KINDS_BY_NAME = {name: kind for kind, names in _NAMES_BY_KIND.items() for name in names.split()}

# Inputs that are weights at any size. Running statistics are excluded.
WEIGHT_INDICES = {
    **dict.fromkeys(_NAMES_BY_KIND["norm"].split(), (1, 2)),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), (1, 2, 3, 4)),
    "SkipGroupNorm": (1, 2, 4),
    **dict.fromkeys(("PRelu", "FastGelu", "BiasGelu", "BiasSplitGelu", "BiasAdd"), (1,)),
    **dict.fromkeys(("EmbedLayerNormalization", "QEmbedLayerNormalization"), (2, 3, 4, 5, 6)),
    **dict.fromkeys(("Gather", "GatherND", "GatherBlockQuantized", "TorchEmbedding"), (0,)),
    "LinearAttentionGate": (1, 2),
}
# Inputs that can be weights, depending on their size and origin: biases, scales and learned tokens.
ALL_INDICES = range(2**31)
CANDIDATE_WEIGHT_INDICES = {
    **dict.fromkeys(("Add", "Mul", "Sum", "Concat"), ALL_INDICES),
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), (0, 3)),
    "QLinearConcat": range(2, 2**31, 3),
}


def get_non_mac_kind(node: Node) -> str | None:
    """Return the kind of `node` if it is known to have no MACs, and None otherwise."""
    if node.domain == "ai.onnx.ml":  # label mapping in a converted classifier
        return "copy" if node.op in ("ZipMap", "ArrayFeatureExtractor", "LabelEncoder") else None
    return (
        _KINDS_BY_NAME.get(node.op) if not node.domain or node.domain in RUNTIME_DOMAINS else None
    )
