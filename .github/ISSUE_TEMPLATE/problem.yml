name: Report a problem
description: An error, a hang, a wrong answer or a slow run
body:
  - type: textarea
    id: command
    attributes:
      label: What you ran, and what happened
      description: The command, and all that it printed with `--verbose`.
      render: shell
    validations:
      required: true
  - type: textarea
    id: verify
    attributes:
      label: The output of `tpinfer verify --json --model YOUR_MODEL`
      description: >-
        Start it as you started the job, on the same GPUs. It prints one object even when it fails.
        The object holds host names, the model's path and your NCCL settings, so read it before you post it.
      render: json
    validations:
      required: true
