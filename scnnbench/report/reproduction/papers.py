"""The values that the two papers report. Accuracies are fractions, on the test set by default."""

SCNNB_PAPER = (
    'Lei, Liu, Dai and Ling, "Shallow convolutional neural network for image classification", '
    "SN Applied Sciences 2:97 (2020), doi:10.1007/s42452-019-1903-4"
)
ICNN_PAPER = (
    "Chattyopadhyay, Maity, Debnath, Ghosh, Chakraborty, Mitra, Islam and Saha, "
    '"Classification of MNIST Image Dataset Using Improved Convolutional Neural Network" (2022)'
)

# Eq. 3 for one 1×28×28 image, to the paper's two significant digits.
PUBLISHED_EQ3: dict[str, float] = {"scnnb": 3.8e6}
PUBLISHED_EQ3_IMAGE_SHAPE = (1, 28, 28)

SCNNB_VARIANTS = ("scnnb", "scnnb-a", "scnnb-b")
SCNNB_DATASETS = ("mnist", "fashion-mnist", "cifar10")
ICNN_CASES = ("icnn-base", "icnn-da", "icnn-bn", "icnn")
CIFAR10_JPEG = "cifar10-jpeg"

# The 13 runs. None: the paper's text gives no value.
PUBLISHED_ACCURACY: dict[tuple[str, str], float | None] = {
    ("scnnb", "mnist"): 0.9954,
    ("scnnb-a", "mnist"): 0.9948,
    ("scnnb-b", "mnist"): 0.9946,
    ("scnnb", "fashion-mnist"): 0.9369,
    ("scnnb-a", "fashion-mnist"): 0.9356,
    ("scnnb-b", "fashion-mnist"): 0.9327,
    ("scnnb", "cifar10"): 0.8669,
    ("scnnb-a", "cifar10"): None,
    ("scnnb-b", "cifar10"): None,
    ("icnn-base", "mnist"): None,
    ("icnn-da", "mnist"): 0.9928,
    ("icnn-bn", "mnist"): 0.9922,
    ("icnn", "mnist"): 0.9968,
}
# The accuracy of scnnb minus that of each variant on CIFAR-10, averaged over all epochs.
PUBLISHED_CIFAR10_GAP = {"scnnb-a": 0.0472, "scnnb-b": 0.0367}
# Final (training, validation) accuracy.
PUBLISHED_ICNN_FINAL_ACCURACY: dict[str, tuple[float, float | None]] = {
    "icnn-base": (0.9966, None),
    "icnn-da": (0.9925, 0.9920),
    "icnn-bn": (0.9931, 0.9917),
    "icnn": (0.9928, 0.9946),
}
# The range of the fraction of time spent in pooling and dense layers.
PUBLISHED_POOL_AND_DENSE_FRACTION = (0.05, 0.10)

# The deep networks that SCNNB is claimed to train faster than, and their torchvision prefixes.
DEEP_NETWORKS = {
    "AlexNet": "alexnet",
    "VGG16": "vgg16",
    "ResNet": "resnet",
    "MobileNet": "mobilenet",
}
