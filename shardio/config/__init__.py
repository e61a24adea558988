"""Build datasets and loaders from YAML configs and from NeMo configs."""

from shardio.config.config import Config, load_config
from shardio.config.nemo import from_nemo_config, translate_nemo_config

__all__ = ["Config", "from_nemo_config", "load_config", "translate_nemo_config"]
