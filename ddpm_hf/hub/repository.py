"""Making or finding the repository to publish to."""

from typing import NamedTuple

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from ddpm_hf.errors import UserError
from ddpm_hf.runtime.retrying import patiently

REFUSED = (401, 403)


class Target(NamedTuple):
    repo_id: str
    private: bool | None = None
    """None makes a new repository private, and takes an existing one as it is."""
    token: str | None = None
    revision: str | None = None
    create_pr: bool = False


class Repo(NamedTuple):
    api: HfApi
    id: str
    private: bool
    files: set[str]


@patiently
def open_repo(target: Target) -> Repo:
    """The repository, made if need be, once the token is seen to have the right to write to it."""
    try:
        return _open(HfApi(token=target.token), target)
    except HFValidationError as error:
        raise UserError(str(error)) from None
    except HfHubHTTPError as error:
        if error.response.status_code not in REFUSED:
            raise
        advice = "Run `hf auth login` with a write token."
        raise PermissionError(f"The Hub refused the token for {target.repo_id}. {advice}") from None


def _open(api: HfApi, target: Target) -> Repo:
    private, revision = target.private is not False, target.revision
    try:
        repo_id = api.create_repo(target.repo_id, private=private).repo_id
        created = True
    except HfHubHTTPError as error:
        if error.response.status_code not in (403, 409):
            raise
        # It exists, or the token may write to it without being allowed to create repositories.
        repo_id = api.create_repo(target.repo_id, private=private, exist_ok=True).repo_id
        created = False
    if not created and not target.create_pr:  # The call above passes any token that can read.
        api.auth_check(repo_id, write=True)
    if revision not in (None, "main") and not str(revision).startswith("refs/"):
        api.create_branch(repo_id, branch=str(revision), exist_ok=True)
    if created:
        return Repo(api, repo_id, private, set())
    info = api.model_info(repo_id, revision=revision)
    if target.private is not None and bool(info.private) != private:
        now, wanted = ("public", "private") if private else ("private", "public")
        raise UserError(f"{repo_id} exists and is {now}. Make it {wanted} in its settings, or choose another name.")
    return Repo(api, repo_id, bool(info.private), {file.rfilename for file in info.siblings or ()})
