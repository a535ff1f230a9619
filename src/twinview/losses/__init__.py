"""Self-supervised losses for any training loop.

Each loss of the SimCLR family takes two or more views of shape (N, D), in which row i comes from image i. Every row of
every view is an anchor. Its positives are the other views of its image, and its negatives are the views of other
images. In the formulas, `p` is the anchor's similarity to one positive, and `s` its similarity to a negative. The
result is the mean over all anchors and their positives.

The losses are computed in float32, also under autocast, or in float64 for float64 input. Their memory is linear in N.
They have no second derivative.

The losses of later methods (`moco`, `nnclr`, `supcon`, `byol`, `simsiam`, `vicreg`, `barlow_twins` and `dino`) have the
same precision. Each describes its own arguments, and stores its whole similarity matrix for the backward pass.

The docstrings cite these papers:

- SimCLR: Chen et al., "A Simple Framework for Contrastive Learning of Visual Representations", arXiv:2002.05709.
- Wang & Liu: "Understanding the Behaviour of Contrastive Loss", arXiv:2012.09740.
"""

from twinview.losses.contrastive import contrastive_loss
from twinview.losses.contrastive_variants import moco, nnclr, supcon
from twinview.losses.decorrelation import barlow_twins, vicreg
from twinview.losses.functional import Options, decoupled, hard, hard_simple, nt_logistic, nt_xent, simple, triplet
from twinview.losses.memory_bank import MemoryBank
from twinview.losses.self_distillation import byol, dino, simsiam

__all__ = [
    "MemoryBank",
    "Options",
    "barlow_twins",
    "byol",
    "contrastive_loss",
    "decoupled",
    "dino",
    "hard",
    "hard_simple",
    "moco",
    "nnclr",
    "nt_logistic",
    "nt_xent",
    "simple",
    "simsiam",
    "supcon",
    "triplet",
    "vicreg",
]
