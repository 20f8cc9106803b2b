"""Publishing a pipeline and its model card."""

from ddpm_hf.hub.card import write_card
from ddpm_hf.hub.repository import Target, open_repo
from ddpm_hf.hub.upload import publish, published_record, retry_advice

__all__ = ["Target", "open_repo", "publish", "published_record", "retry_advice", "write_card"]
