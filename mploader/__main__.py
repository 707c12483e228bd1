from mploader.cli.main import main

main()
