# What the CUDA provider of onnxruntime-gpu 1.32.0 has kernels for at opset 20, as `get_all_opkernel_def` lists it.
# The types are those of an operator's first input, and for Where of its second. Rarer types are left out.
float32 float16 float64:
  [AveragePool, BatchNormalization, Ceil, Conv, ConvTranspose, Cos, DeformConv, DepthToSpace, Einsum, Elu, Floor, GRU,
  GlobalAveragePool, GlobalMaxPool, HardSigmoid, HardSwish, InstanceNormalization, LRN, LSTM, LeakyRelu, Log,
  LogSoftmax, MaxPool, PRelu, RNN, RandomNormal, RandomUniform, Reciprocal, ReduceLogSum, ReduceLogSumExp,
  ReduceSumSquare, RoiAlign, Round, Selu, Sin, Softplus, Softsign, SpaceToDepth, ThresholdedRelu]
float32 float16 bfloat16 float64 int64 int32 bool:
  [Cast, Compress, Concat, Expand, Flatten, Gather, GatherElements, Identity, RandomNormalLike, RandomUniformLike,
  Reshape, ReverseSequence, Scan, ScatterElements, ScatterND, Shape, Size, Slice, Split, Squeeze, Transpose, Trilu,
  Unsqueeze]
float32 float16 bfloat16 float64:
  [ArgMax, ArgMin, Dropout, Erf, Exp, FusedMatMul, Gelu, Gemm, IsInf, IsNaN, LayerNormalization, MatMul, Relu,
  Sigmoid, Softmax, Sqrt, Sum, Tanh]
float32 float16 bfloat16 float64 int64 int32:
  [Abs, Add, Div, Max, Min, Mod, Mul, Neg, Pow, ReduceSum, Sign, Sub, Tile, Where]
float32 float16 float64 int64 int32:
  [CumSum, Greater, GreaterOrEqual, Less, LessOrEqual, ReduceMax, ReduceMin, Shrink, TopK]
bool:
  [And, If, Not, Or, Xor]
int64 int32:
  [BitwiseAnd, BitwiseNot, BitwiseOr, BitwiseXor, OneHot]
float32 float16 float64 int32:
  [ReduceL1, ReduceL2, ReduceProd, Resize]
int64:
  [ConstantOfShape, Loop]
float32 float64 int64 int32:
  [EyeLike, Range]
float32 float16:
  [LpNormalization, QuantizeLinear]
float32 float16 float64 int64:
  [Clip]
float32 float16 float64 int64 int32 bool:
  [Equal]
float32 float16 bfloat16 float64 int64 bool:
  [GatherND]
float32:
  [GridSample]
float32 float16 int64 int32 bool:
  [NonZero]
float32 float16 bfloat16 float64 bool:
  [Pad]
float32 float16 bfloat16 float64 int32:
  [ReduceMean]
