"""Stock torchvision: preprocessing for any photo, and detectors with their own postprocessing."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torchvision import models, ops
from torchvision.models import detection
from torchvision.transforms import v2

from tests.support import assert_matches_eager

pytestmark = pytest.mark.filterwarnings("error:the export")


def test_preprocessing_takes_photos_of_any_shape():
    preset = models.ResNet18_Weights.DEFAULT.transforms(resize_size=12, crop_size=9)
    second = v2.Compose([v2.Resize(10, max_size=14), v2.CenterCrop(9), v2.Normalize([0.5] * 3, [0.2, 0.3, 0.4])])
    run = assert_matches_eager(
        lambda image: (preset(image), second(image)),
        torch.rand(3, 20, 30),
        dynamic_shapes=({1: Dim.DYNAMIC, 2: Dim.DYNAMIC},),
        more_args=[(torch.rand(3, *size),) for size in [(31, 18), (16, 16), (12, 15), (7, 40), (10, 13)]],
        atol=1e-4,
    )
    assert not run.main.signature.guards


def test_suppression_after_a_score_filter_takes_any_number_of_boxes():
    def detect(boxes, scores, classes, least):
        kept = scores > least
        return ops.batched_nms(boxes[kept], scores[kept], classes[kept], 0.3)

    corners = torch.rand(1200, 2) * 50
    given = torch.cat([corners, corners + 5 + torch.rand(1200, 2) * 9], 1), torch.rand(1200), torch.randint(3, (1200,))
    given[0][:40] *= 1e-12  # Moved apart in any precision, these would have no area.
    none, few, many = ((*given, torch.tensor(least)) for least in (2.0, 0.9, 0.01))
    assert_matches_eager(detect, *few, more_args=[none, many])


class Backbone(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 4, 16, stride=16)

    def forward(self, x):
        features = super().forward(x)
        return {"0": features, "1": features[..., ::2, ::2]}


def faster_rcnn():
    return detection.FasterRCNN(
        Backbone(),
        min_size=64,
        max_size=64,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16,), (32,)), ((1.0,),) * 2),
        box_roi_pool=ops.MultiScaleRoIAlign(["0", "1"], 2, 2, canonical_scale=24, canonical_level=5),
        box_head=detection.faster_rcnn.TwoMLPHead(16, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 3),
    )


def ssdlite(classes=91):
    anchors = detection.anchor_utils.DefaultBoxGenerator([[2], [2]])
    head = detection.ssdlite.SSDLiteHead([4, 4], anchors.num_anchors_per_location(), classes, nn.BatchNorm2d)
    for parameter in head.parameters():  # Equal scores would leave the order to rounding.
        nn.init.normal_(parameter, std=0.5)
    return detection.ssd.SSD(Backbone(), anchors, (64, 64), classes, head=head, score_thresh=0.02, topk_candidates=9)


@pytest.mark.parametrize("build", [ssdlite, pytest.param(faster_rcnn, marks=pytest.mark.long)])
def test_a_detector_with_its_own_postprocessing(build):
    images = [[torch.rand(3, 48, 64)] for _ in range(2)]
    assert_matches_eager(build().eval(), images[0], more_args=[(images[1],)], atol=1e-3)


def test_a_detectors_preprocessing_takes_photos_of_any_usual_shape():
    transform = detection.transform.GeneralizedRCNNTransform(160, 280, [0.5] * 3, [0.2] * 3).eval()
    layers = nn.Sequential(nn.Conv2d(3, 4, 7, 4, 3), nn.MaxPool2d(3, 2, 1))
    with pytest.warns(UserWarning, match=">= 129"):
        run = assert_matches_eager(
            lambda image: layers(transform([image])[0].tensors).permute(0, 2, 3, 1).reshape(-1, 2),
            torch.rand(3, 48, 64),
            dynamic_shapes=({1: Dim.DYNAMIC, 2: Dim.DYNAMIC},),
            more_args=[(torch.rand(3, *size),) for size in [(64, 48), (90, 160), (50, 50), (49, 98), (300, 201)]],
            atol=1e-4,
        )
    assert len(run.main.signature.guards) == 2  # that neither side is resized to a sliver
