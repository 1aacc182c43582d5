from imagenet18.cli.app import main

main()
