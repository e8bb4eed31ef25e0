from gcomp.cli.main import app

app(prog_name="gcomp")
