"""The network that a run starts from, and the course that trains it."""

import torch

from runtime.errors import InputError

from .. import pretrained
from ..base import Network
from ..lite.network import Lite
from ..network import MMN
from .lite.course import LiteCourse
from .paper.course import PaperCourse
from .ranks import Ranks
from .recipe import Settings

# A course gives the loop its stages, their batches and their objective.
Course = PaperCourse | LiteCourse


def load_teacher(settings: Settings) -> Network | None:
    if not settings.teacher:
        return None
    return pretrained.load_network(settings.teacher, settings.teacher_backbone_file, "--teacher-backbone-file")


def inherits_terms(settings: Settings, teacher: Network | None) -> bool:
    """Whether the run starts from shipped weights, or is taught by some that are not for commercial use."""
    return bool((settings.ckpt and pretrained.is_shipped(settings.ckpt)) or (teacher and teacher.non_commercial))


def initial_network(settings: Settings) -> Network:
    torch.manual_seed(settings.seed)
    network: Network
    if settings.ckpt:
        network = pretrained.load_network(settings.ckpt, settings.backbone_file)
        if settings.network not in (None, network.name):
            raise InputError(f"{settings.ckpt} is the {network.name} network. Leave --network out.")
        if settings.backbone not in (None, network.backbone):
            raise InputError(f"{settings.ckpt} has {network.backbone}, not {settings.backbone}. Leave --backbone out.")
        settings.check_fits(network.name)
    elif settings.new_network == Lite.name:
        network = pretrained.bare_lite(settings.backbone_file, settings.shallow_file)
    else:
        network = pretrained.bare_paper(settings.backbone or "resnet101", settings.backbone_file)
    return network


def course_for(network: Network, settings: Settings, ranks: Ranks) -> Course:
    """The course for this network. This also freezes what is not trained, and adds a motion head if it needs one."""
    for name, weight in network.named_parameters():
        weight.requires_grad_(
            not (settings.freeze_backbone and network.anatomy.matches(network.anatomy.backbone, name))
        )
    course: Course
    if isinstance(network, Lite):
        course = LiteCourse(network, settings, ranks)
    else:
        assert isinstance(network, MMN)
        course = PaperCourse(network, settings, ranks)
    if network.motion_head is None and any(stage.frames > 1 for stage in course.stages):
        network.add_motion_head()
    return course
