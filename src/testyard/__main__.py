from testyard.cli import main

main(prog_name="testyard")
