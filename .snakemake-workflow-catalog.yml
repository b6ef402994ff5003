usage:
  mandatory-flags:
    desc: Without --configfile, the demo runs.
    flags:
  software-stack-deployment:
    conda: true
    singularity: false
    singularity+conda: false
  report: true
