import pytest
from helpers.families import family_file
from helpers.rotated import rotated_file
from helpers.rotated_cases import CASES


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    made = {}

    def files(case):
        """The rotated file, and the true model's."""
        if case not in made:
            family, changes, rotation = CASES[case]
            made[case] = rotated_file(
                family_file(tmp_path_factory.mktemp("rotated"), family, **changes), format="Q4_0", **rotation
            )
        return made[case]

    return files
