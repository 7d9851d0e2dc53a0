"""Name what photos show, with ResNet-50. Without any, it takes scikit-learn's two. Needs exprc[models,examples]."""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import exprc
from exprc import dsl, nn

NAME = "timm/resnet50.a1_in1k"
NAME_WITH_LABELS = "microsoft/resnet-50"  # Its configuration names ImageNet's classes, which timm's does not.
# These are from the model's configuration: it sees the middle 95% of a photo, and standardises each colour.
SIZE, UNCROPPED_SIZE = 224, 235
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def convolution_and_norm(
    inputs: int, outputs: int, size: int, stride: int, engine: exprc.ComputeEngine
) -> tuple[nn.Conv2d, nn.BatchNorm]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False, engine=engine)
    return convolution, nn.BatchNorm(outputs, engine=engine)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, engine: exprc.ComputeEngine) -> None:
        self.conv1, self.bn1 = convolution_and_norm(inputs, width, 1, 1, engine)
        self.conv2, self.bn2 = convolution_and_norm(width, width, 3, stride, engine)
        self.conv3, self.bn3 = convolution_and_norm(width, 4 * width, 1, 1, engine)
        self.relu = nn.ReLU()
        shortcut = convolution_and_norm(inputs, 4 * width, 1, stride, engine) if inputs != 4 * width else ()
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: dsl.Expr) -> dsl.Expr:
        y = self.relu(self.bn1(self.conv1(x)))
        y = self.relu(self.bn2(self.conv2(y)))
        return self.relu(self.bn3(self.conv3(y)) + self.downsample(x))


class ResNet50(nn.Module):
    """ResNet50 maps images (batch, 3, height, width) to the logits of ImageNet's 1,000 classes."""

    def __init__(self, engine: exprc.ComputeEngine) -> None:
        def stage(inputs: int, width: int, stride: int, blocks: int) -> nn.Sequential:
            later = (Bottleneck(4 * width, width, 1, engine) for _ in range(blocks - 1))
            return nn.Sequential(Bottleneck(inputs, width, stride, engine), *later)

        self.conv1, self.bn1 = convolution_and_norm(3, 64, 7, 2, engine)
        self.relu, self.maxpool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        self.layer1 = stage(64, 64, 1, blocks=3)
        self.layer2 = stage(256, 128, 2, blocks=4)
        self.layer3 = stage(512, 256, 2, blocks=6)
        self.layer4 = stage(1024, 512, 2, blocks=3)
        self.fc = nn.Linear(2048, 1000, engine=engine)

    def forward(self, x: dsl.Expr) -> dsl.Expr:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def load(engine: exprc.ComputeEngine) -> ResNet50:
    model = ResNet50(engine)
    model.load_state_dict(load_file(hf_hub_download(NAME, "model.safetensors")))
    return nn.freeze(model)


def pixels(photo: Path) -> np.ndarray:
    """Return the photo as the model takes it, in the shape (3, SIZE, SIZE)."""
    with Image.open(photo) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    square = np.asarray(ImageOps.fit(upright, (UNCROPPED_SIZE, UNCROPPED_SIZE)), np.float32)
    middle = slice((UNCROPPED_SIZE - SIZE) // 2, (UNCROPPED_SIZE + SIZE) // 2)
    return ((square[middle, middle] / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def sample_photos() -> list[Path]:
    from sklearn.datasets import load_sample_images

    return [Path(name) for name in load_sample_images().filenames]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="*", type=Path)
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    photos = options.photos or sample_photos()
    try:
        images = [pixels(photo) for photo in photos]
    except OSError as error:
        parser.error(str(error))
    labels = json.loads(Path(hf_hub_download(NAME_WITH_LABELS, "config.json")).read_bytes())["id2label"]
    classify = exprc.jit(nn.Sequential(load(exprc.open_engine("gpu" if options.gpu else "cpu")), nn.Softmax()))
    for photo, image in zip(photos, images, strict=True):
        [probabilities] = classify(image[None])
        print(photo.name)
        for number in np.argsort(-probabilities)[:3]:
            print(f"  {probabilities[number]:6.1%}  {labels[str(number)]}")


if __name__ == "__main__":
    main()
