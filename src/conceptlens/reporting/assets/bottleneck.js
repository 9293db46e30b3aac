// Runs a bottleneck's linear head on the reader's corrections, as ConceptBottleneck.forward does.
"use strict";

document.querySelectorAll("[data-bottleneck]").forEach((root) => {
  const head = JSON.parse(root.querySelector("script").textContent);
  const part = (role) => root.querySelector(`[data-role=${role}]`);
  const sum = (values) => values.reduce((a, b) => a + b, 0);
  const concepts = [...root.querySelectorAll(".correctable")].map((row) => ({
    row,
    control: row.querySelector("select, input"),
    units: Array.from({ length: +row.dataset.size }, (_, k) => +row.dataset.start + k),
  }));

  function reading({ control, units }, unit) {
    if (control.value === "") return head.readings[unit];
    if (control.type === "number") return (control.value - head.centre[unit]) / head.scale[unit];
    const on = +control.value === (units.length > 1 ? unit - units[0] : 1);
    return (on ? head.present : head.absent)[unit];
  }

  function showClasses(logits, order) {
    const odds = logits.map((logit) => Math.exp(logit - logits[order[0]]));
    [...part("classes").children].forEach((row, place) => {
      const share = `${((100 * odds[order[place]]) / sum(odds)).toFixed(1)}%`;
      row.querySelector("bdi").textContent = head.classes[order[place]];
      row.querySelector("rect").setAttribute("width", share);
      row.querySelector(".value").textContent = share;
    });
  }

  function showEffects(readings, [first, second]) {
    const effect = (u) => (head.weight[first][u] - head.weight[second][u]) * (readings[u] - head.neutral[u]);
    const effects = concepts.map(({ units }) => sum(units.map(effect)));
    const longest = Math.max(...effects.map(Math.abs)) || 1;
    concepts.forEach(({ row, control }, k) => {
      const [length, against] = [(50 * Math.abs(effects[k])) / longest, effects[k] < 0];
      row.classList.toggle("corrected", control.value !== "");
      row.querySelector("svg").setAttribute("class", `bar ${against ? "negative" : "positive"}`);
      row.querySelector("rect").setAttribute("x", `${against ? 50 - length : 50}%`);
      row.querySelector("rect").setAttribute("width", `${length}%`);
      row.querySelector(".value").textContent = (against ? "−" : "+") + Math.abs(effects[k]).toFixed(2);
    });
    part("lead").textContent = `Bars: what each adds to the gap in logits between “${head.classes[first]}” and “${head.classes[second]}”.`;
  }

  function update() {
    const readings = [];
    for (const concept of concepts) for (const u of concept.units) readings[u] = reading(concept, u);
    const logits = head.weight.map((row, k) => head.bias[k] + sum(row.map((w, u) => w * readings[u])));
    const order = [...logits.keys()].sort((a, b) => logits[b] - logits[a]);
    showClasses(logits, order);
    showEffects(readings, order);
    const count = concepts.filter(({ control }) => control.value !== "").length;
    part("count").textContent = count ? `With ${count} corrected.` : "No concept is corrected.";
    part("reset").hidden = !count;
  }

  part("reset").addEventListener("click", () => {
    for (const { control } of concepts) control.value = "";
    update();
  });
  root.addEventListener("input", update);
  update();
});
