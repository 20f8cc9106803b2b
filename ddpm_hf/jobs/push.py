"""Publish a saved pipeline."""

from ddpm_hf import hub
from ddpm_hf.config.commands import Push
from ddpm_hf.pipeline.opening import open_pipeline, speed_up
from ddpm_hf.runtime.session import session
from ddpm_hf.runtime.team import Team


def run(settings: Push) -> str:
    """Returns the commit's URL."""
    settings.refuse(["label_column"], "on a push")
    with session(settings) as (settings, team):
        return team.on_main(lambda: _push(settings, team))


def _push(settings: Push, team: Team) -> str:
    pipe = open_pipeline(settings.model, team)
    speed_up(pipe, settings)
    with hub.retry_advice(**settings.given()):
        return pipe.push_to_hub(
            settings.repo_id,
            private=False if settings.public else None,
            variant=settings.variant,
            revision=settings.revision,
            dataset=settings,
            allow_memorised=settings.allow_memorised,
            allow_unchecked=settings.allow_unchecked,
        )
