from resources import run

from worker.deploy.sagemaker.invoke import *

if __name__ == "__main__":
    run(main)
