import subprocess
import sys


def test_the_import_of_hf_names_its_extra():
    code = "import sys; sys.modules['torch'] = None; import mploader.hf"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ModuleNotFoundError: mploader.hf needs" in result.stderr
    assert "pip install 'mploader[hf]'" in result.stderr
