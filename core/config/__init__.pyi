from .parsing import merge_mappings as merge_mappings
from .presets import PRESETS as PRESETS
from .schema import (
    PLUGIN_SECTIONS as PLUGIN_SECTIONS,
    DataConfig as DataConfig,
    RunConfig as RunConfig,
    VolumeConfig as VolumeConfig,
)
from .structuring import structure as structure, unstructure as unstructure
