from setuptools import find_packages, setup

setup(
    name="pynccl_lite",
    version="0.1.0",
    description="NCCL collectives from pure Python, on CUDA streams and in CUDA graphs",
    packages=find_packages(include=["pynccl_lite*"]),
    package_data={"pynccl_lite": ["py.typed"]},
    python_requires=">=3.10",
    install_requires=[
        "torch>=2.11",
        "numpy>=1.26",
        "ml_dtypes>=0.5",
        "typer>=0.15",
        "rich",
        "nvidia-ml-py",
        "pydantic>=2.7",
        "PyYAML>=6",
        "safetensors>=0.5",
    ],
    extras_require={
        "cu12": ["cupy-cuda12x", "nvidia-nccl-cu12>=2.18"],
        "cu13": ["cupy-cuda13x", "nvidia-nccl-cu13"],
        "plot": ["matplotlib"],
        "hf": ["peft", "transformers>=5.17"],
        "fp8": ["torchao>=0.18"],
        "dev": [
            "hypothesis",
            "import-linter",
            "markdown-it-py",
            "mypy",
            "pytest",
            "pytest-timeout",
            "ruff",
            "types-PyYAML",
        ],
    },
    entry_points={"console_scripts": ["pynccl-lite = pynccl_lite.cli:main"]},
)
