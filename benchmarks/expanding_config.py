"""Times the refusal of a small config whose `${...}` would expand without end.

python benchmarks/expanding_config.py
"""

import os

from processes import python, scratch_folder

LEVELS = 80
FORMS = {"text": "'${{{0}}}${{{0}}}'", "lists": "['${{{0}}}', '${{{0}}}']"}


def main() -> None:
    for name, form in FORMS.items():
        lines = ["k0: ha", *(f"k{n + 1}: {form.format(f'k{n}')}" for n in range(LEVELS))]
        with scratch_folder() as folder:
            size = (folder / "config.yaml").write_text("\n".join(lines))
            before = os.times()
            python(folder, "-m", "tpuexp", "experiment=config.yaml", code=2)
            after = os.times()
        user = after.children_user - before.children_user
        seconds = user + after.children_system - before.children_system
        print(f"{name}: {size:,} bytes are refused in {seconds:.1f} CPU seconds")


if __name__ == "__main__":
    main()
