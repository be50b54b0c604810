from resources import run

from worker.deploy.sagemaker.create import *

if __name__ == "__main__":
    run(main)
