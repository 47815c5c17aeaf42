"""A small file of a job that is lost or damaged gets one message, with the way out."""

import pytest

from rankwise.core import files
from rankwise.errors import UserError
from rankwise.lens.folder import FitFolder
from rankwise.model.inherited import Inherited, read_inherited, write_inherited
from rankwise.store.run import RunFolder
from rankwise.tokenize.plan import WorkFolder


def test_a_changed_id_in_inherited_json_is_noticed(tmp_path):
    run = RunFolder(tmp_path)
    inherited = Inherited(knows_start_token=True, token_ids={"eos_token_id": 50256}, generation={"top_p": 0.9})
    write_inherited(run, inherited)
    assert read_inherited(run) == inherited
    run.inherited_file.write_text(run.inherited_file.read_text().replace(": 50256", ": 50257"))
    with pytest.raises(UserError, match="does not match its checksum"):
        read_inherited(run)

    lines = run.inherited_file.read_text().splitlines(keepends=True)
    run.inherited_file.write_text("".join(line for line in lines if "sha256" not in line))
    assert read_inherited(run).token_ids == {"eos_token_id": 50257}


@pytest.mark.parametrize(("kind", "way_out"), [(FitFolder, "Run the same command"), (WorkFolder, "tokenize again")])
def test_a_plan_that_is_lost_or_damaged_names_the_way_out(kind, way_out, tmp_path):
    folder = kind(tmp_path)
    with pytest.raises(UserError, match=f"plan.json is lost or damaged.*{way_out}"):
        folder.plan()
    folder.plan_file.parent.mkdir(exist_ok=True)
    files.write_json(folder.plan_file, {"format": 1})
    with pytest.raises(UserError, match=f"plan.json is lost or damaged.*{way_out}"):
        folder.plan()
