"""What kind of sandbox a task asks for."""

import tomllib
from pathlib import Path
from typing import Self

from pydantic import BaseModel, model_validator


class SbxConfig(BaseModel, frozen=True, extra="forbid"):
    pool: str | None = None
    """Make each sample's sandbox in this pool, and not as a job of its own."""
    image: str | None = None
    flavor: str | None = None
    user: str | None = None
    """Who runs commands in a dedicated sandbox. By default `agent`, who is made if need be."""
    network: str | None = None
    """`none`, or what is allowed, such as `pypi.org:443`."""
    idle_timeout: str = "1h"
    """A model may think for long between two commands."""

    @model_validator(mode="after")
    def _fits_its_mode(self) -> Self:
        if self.pool is not None and (self.image or self.flavor or self.user):
            raise ValueError("a pooled sandbox has no image, flavor or user of its own")
        return self

    @classmethod
    def of(cls, config: BaseModel | str | None) -> Self:
        """A string names a TOML file."""
        if isinstance(config, str):
            try:
                return cls.model_validate(tomllib.loads(Path(config).read_text("utf-8-sig")))
            except ValueError as error:
                raise ValueError(f"{config}: {error}") from None
        return cls.model_validate({} if config is None else config)

    def create_arguments(self) -> list[str]:
        flags = self.model_dump(exclude={"image", "user"}, exclude_none=True)
        words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        return words if self.image is None else [*words, "--", self.image]
