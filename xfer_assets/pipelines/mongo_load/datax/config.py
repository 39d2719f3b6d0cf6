"""The MongoLoad settings that reference a job file."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError, ValidationInfo, model_validator

from xfer_assets.orchestration.config import ConfigModel, MongoDatabaseConfig, NonEmptyStr, format_validation_error
from xfer_assets.pipelines.load.config import ColumnConfig


def _stringify_variables(variables: Any) -> Any:
    if not isinstance(variables, dict):
        return variables
    if any(isinstance(variable_value, dict) for variable_value in variables.values()):
        raise ValueError('Quote "{day}" in `variables`: YAML parses it as a mapping otherwise')
    return {
        variable_name: variable_value if variable_value is None else str(variable_value)
        for variable_name, variable_value in variables.items()
    }


_STRINGIFY_VARIABLES = BeforeValidator(_stringify_variables, json_schema_input_type=dict[str, str | float])


class _JobFieldsConfig(ConfigModel):
    job: NonEmptyStr | None = Field(
        None, description="A DataX or DataWorks job file, which supplies the settings omitted here."
    )
    variables: Annotated[dict[str, str], _STRINGIFY_VARIABLES] = Field(
        {}, description="The values of the job's ${variables}, in which {day} is the partition date."
    )
    datasources: dict[str, MongoDatabaseConfig] = Field(
        {}, description="The database and URI environment variable of each `datasource` of the job."
    )


class _TranslationConfig(_JobFieldsConfig):
    """The settings that are validated before the job is translated, because the translation reads them."""

    columns: list[ColumnConfig] = Field([])


class JobConfig(_JobFieldsConfig):
    @model_validator(mode="before")
    @classmethod
    def _apply_job_file(cls, attributes: Any, info: ValidationInfo) -> Any:
        if not (isinstance(attributes, dict) and attributes.get("job")):
            return attributes
        from xfer_assets.pipelines.mongo_load.datax.translate import merge_job_attributes

        try:
            job_fields = _TranslationConfig(
                **{key: attributes[key] for key in _TranslationConfig.model_fields if key in attributes}
            )
        except ValidationError as error:
            raise format_validation_error(_TranslationConfig, error) from None
        job_path = (info.context or {}).get("base", Path.cwd()) / Path(str(job_fields.job)).expanduser()
        datasources = {
            datasource_name: datasource.model_dump() for datasource_name, datasource in job_fields.datasources.items()
        }
        overrides = attributes | job_fields.model_dump(include={"columns"}, exclude_unset=True)
        return merge_job_attributes(overrides, job_path, job_fields.variables, datasources)
