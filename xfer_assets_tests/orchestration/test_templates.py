import dagster as dg
import pytest

from xfer_assets.errors import XferError
from xfer_assets.orchestration.component import render_templates


@pytest.fixture
def render_template(monkeypatch):
    monkeypatch.delenv("UNSET", raising=False)
    monkeypatch.setenv("NAME", "NoneSuch")
    return lambda template: render_templates(template, dg.ResolutionContext.default().with_scope(root="/None"))


@pytest.mark.parametrize("env_value", ["NoneSuch", "None", "007", "[1,2]", ""])
def test_variable_value_is_rendered_verbatim(render_template, monkeypatch, env_value):
    monkeypatch.setenv("NAME", env_value)
    templates = ["{{ env.NAME }}", "{{ env('NAME') }}", "{{ env.UNSET or env.NAME }}", "{{ root }}/{{ env.NAME }}"]
    assert render_template(templates) == [env_value, env_value, env_value, f"/None/{env_value}"]


@pytest.mark.parametrize(
    "template",
    ["{{ env.UNSET }}", "None/{{ env.NAME }}/{{ env.UNSET }}", "{{ 'a' ~ env.UNSET }}", "{{ env.UNSET | upper }}"],
)
def test_unset_variable_error_names_the_variable(render_template, template):
    with pytest.raises(XferError, match=r"has no value\. Set UNSET\."):
        render_template(template)


def test_undefined_name_inside_text_is_rejected(render_template):
    with pytest.raises(XferError, match="'bucket' is undefined"):
        render_template("s3://{{ bucket }}/exports")
