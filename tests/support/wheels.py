"""Makes wheels of one empty module."""

import zipfile


def make_wheel(folder, name, *requirements):
    folder.mkdir(exist_ok=True)
    about = [f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n"]
    about += [f"Requires-Dist: {each}\n" for each in requirements]
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{name}-1.dist-info/METADATA", "".join(about))
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")
