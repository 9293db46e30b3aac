"""Audit, check and repair a classifier of real biographies, with no labels of gender.

The biographies of nurses and surgeons are by De-Arteaga et al. (2019), in the split of
Lertvittayakumjorn, Specia and Toni (2020). Download them from https://github.com/plkumjorn/FIND,
and save them as train.csv and test.csv, with the columns text, label and gender.
"""

import argparse
from pathlib import Path

import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import conceptlens as cl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="the folder with train.csv and test.csv")
folder = parser.parse_args().folder
train, test = (pd.read_csv(folder / f"{split}.csv") for split in ("train", "test"))
training = train["text"].tolist(), train["label"]
testing = test["text"].tolist(), test["label"]
model = make_pipeline(TfidfVectorizer(min_df=5), LogisticRegression(C=10, max_iter=500))
model.fit(*training)

audit = cl.audit(model, *training)
print(audit.summary())

# This is your judgement: "she" and "he" are no part of either job.
shortcuts = ["she", "he"]
before = cl.check(model, *testing, audit=audit, forbid=shortcuts)
repair = cl.repair(model, *training, audit=audit, remove=shortcuts, test=testing)
after = cl.check(repair.model, *testing, audit=audit, forbid=shortcuts)
for result in (before, repair, after):
    print(result.summary())

# The labels of gender serve only to confirm it.
right = pd.DataFrame(
    {"before": model.predict(testing[0]), "after": repair.model.predict(testing[0])}
).eq(test["label"], axis=0)
by_group = right.groupby([test["label"], test["gender"]]).mean()
print(by_group.round(2))

page = Path("conceptlens-out", "repair_biographies", "report.html")
page.parent.mkdir(parents=True, exist_ok=True)
print(f"The report is {cl.report(audit, before, repair, after).save(page)}")
