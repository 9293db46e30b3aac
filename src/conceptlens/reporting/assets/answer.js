// Adds up what the picked words of an answer owe to each player. With none picked, all count.
"use strict";

document.querySelectorAll("[data-answer]").forEach((root) => {
  const { players, logProbabilities, effects, pairs } = JSON.parse(root.querySelector("script").textContent);
  const words = [...root.querySelectorAll("[role=checkbox]")];
  const isPicked = (word) => word.getAttribute("aria-checked") === "true";
  const signed = (value) => (value > 0 ? "+" : "") + value.toFixed(2).replace("-", "−");

  // A pair is named when its interaction is at least half of the strongest player's effect.
  function reading(total, ranked, values) {
    const [first, strongest] = [ranked[0], values[ranked[0]]];
    if (Math.abs(strongest) < 0.1) return "hardly depends on any one part";
    if (strongest < 0) return `is held back most by ${players[first]}`;
    const links = pairs ? players.map((_, k) => total((word) => pairs[word][first][k])) : [];
    const partners = ranked.filter((k) => values[k] > strongest / 4 && Math.abs(links[k]) >= strongest / 2);
    if (!partners.length) return `rests most on ${players[first]}`;
    const [a, b] = [first, partners[0]].sort((x, y) => x - y).map((k) => players[k]);
    return links[partners[0]] > 0 ? `needs ${a} and ${b} together` : `rests on ${a} or ${b}: either suffices`;
  }

  function update() {
    const whole = !words.some(isPicked);
    const total = (of) => words.reduce((sum, word, k) => sum + (whole || isPicked(word) ? of(k) : 0), 0);
    const values = players.map((_, k) => total((word) => effects[word][k]));
    const ranked = [...values.keys()].sort((a, b) => Math.abs(values[b]) - Math.abs(values[a]));
    const chance = (100 * Math.exp(total((word) => logProbabilities[word]))).toPrecision(2);
    root.querySelector("[data-reading]").textContent =
      `${whole ? "The whole answer" : "This part"} (probability ${+chance}%) ${reading(total, ranked, values)}.`;
    root.querySelectorAll("li").forEach((row, rank) => {
      const value = values[ranked[rank]];
      const length = (50 * Math.abs(value)) / Math.max(Math.abs(values[ranked[0]]), 1);
      const bar = row.querySelector(".bar");
      row.querySelector("bdi").textContent = players[ranked[rank]];
      row.querySelector(".value").textContent = signed(value);
      bar.setAttribute("class", `bar ${value < 0 ? "negative" : "positive"}`);
      bar.firstChild.setAttribute("x", `${value < 0 ? 50 - length : 50}%`);
      bar.firstChild.setAttribute("width", `${length}%`);
    });
  }

  words.forEach((word) => {
    const flip = () => {
      word.setAttribute("aria-checked", !isPicked(word));
      update();
    };
    word.addEventListener("click", flip);
    word.addEventListener("keydown", (event) => {
      if (event.key !== " " && event.key !== "Enter") return;
      event.preventDefault();
      flip();
    });
  });
  update();
});
