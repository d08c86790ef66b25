"""Readers, which list a dataset's files as `Sample` records."""

from fastk.data.readers.casia import CasiaFasd
from fastk.data.readers.cefa import CasiaCefa
from fastk.data.readers.celeba import CelebASpoof
from fastk.data.readers.hifimask import HiFiMask
from fastk.data.readers.msu import MsuMfsd
from fastk.data.readers.oulu import OuluNpu
from fastk.data.readers.padisi import PadisiFace
from fastk.data.readers.public import PublicDataset
from fastk.data.readers.replay import ReplayAttack
from fastk.data.readers.rose import RoseYoutu
from fastk.data.readers.siw import Siw
from fastk.data.readers.siw_mv2 import SiwMv2
from fastk.data.readers.surf import CasiaSurf
from fastk.data.readers.synthetic import Synthetic
from fastk.data.readers.uniattack import UniAttackData
from fastk.data.readers.wmca import Wmca
from fastk.registry import DATASETS
from fastk.runtime.datasets.configs import READER_TYPES
from fastk.runtime.datasets.folder import Folder
from fastk.runtime.datasets.manifest import Manifest
from fastk.runtime.datasets.reader import Reader

for _name, _reader_type in READER_TYPES.items():
    DATASETS.register_module(_name, module=_reader_type)
