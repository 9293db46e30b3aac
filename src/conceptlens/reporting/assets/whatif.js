// Shows as many concepts as the slider says, lights their players, and gives the scores for the
// players that are switched on.
// A mask is an array of booleans, since a game may have more players than an integer has bits.
"use strict";

document.querySelectorAll("[data-game]").forEach((root) => {
  const game = JSON.parse(root.querySelector("script").textContent);
  const all = (selector) => [...root.querySelectorAll(selector)];
  const players = all("[data-player]");
  const switches = all("[role=switch]");
  const concepts = all("[data-concept]");
  const present = Array(game.players).fill(true);
  const { listed, table, offset, scale, missing } = game.scores;
  const bytes = table && new DataView(Uint8Array.from(atob(table), (c) => c.charCodeAt(0)).buffer);
  const digits = new Intl.NumberFormat("en", {
    minimumFractionDigits: game.decimals,
    maximumFractionDigits: game.decimals,
  });
  const slider = root.querySelector("input[type=range]");
  let rows, chosen;

  // The only place that knows the model's scores. Undefined means that the page has none.
  function modelScore() {
    const key = present.map((on, k) => Number(on || game.inert.includes(k))).join("");
    if (key in listed || !bytes) return listed[key];
    const index = present.reduce((sum, on, k) => sum + on * 2 ** k, 0);
    return offset + scale * bytes.getFloat32(4 * index, true);
  }

  function fires(index, mask) {
    const [kind, members] = game.concepts[index];
    return members[kind === "and" ? "every" : "some"]((k) => mask[k]);
  }

  // Each of "the others" adds its own share.
  function sumFor(mask) {
    const adds = ([index, effect, shares]) =>
      shares.length
        ? shares.reduce((sum, share, k) => sum + share * mask[game.concepts[index][1][k]], 0)
        : effect * fires(index, mask);
    return rows.reduce((total, row) => total + adds(row), game.intercept);
  }

  const format = (value) => digits.format(value).replace(/^-(?=[0.]*$)/, "").replace("-", "−");
  const show = (name, text) => (root.querySelector(`[data-show=${name}]`).textContent = text);

  function probability(logOdds) {
    const percent = 100 / (1 + Math.exp(-logOdds));
    return percent > 99.9 ? ">99.9%" : percent < 0.1 ? "<0.1%" : `${percent.toFixed(1)}%`;
  }

  function update() {
    const score = modelScore();
    show("model", score === undefined ? "unknown" : format(score));
    if (game.isLogOdds) show("probability", score === undefined ? "unknown" : probability(score));
    show("missing", score === undefined ? missing : "");
    show("sum", format(sumFor(present)));
    players.forEach((each) => each.classList.toggle("off", !present[each.dataset.player]));
    switches.forEach((each) => each.setAttribute("aria-checked", present[each.dataset.player]));
    concepts.forEach((each) => each.classList.toggle("idle", !fires(each.dataset.concept, present)));
  }

  function light(index) {
    const members = game.concepts[index]?.[1] ?? [];
    const effect = rows.find((row) => row[0] === index)?.[1] ?? 0;
    players.forEach((each) => each.classList.toggle("lit", members.includes(+each.dataset.player)));
    setTone(root, effect);
    root.querySelector(".input").classList.toggle("lighting", index !== null);
  }

  function setTone(element, effect) {
    element.classList.toggle("positive", effect >= 0);
    element.classList.toggle("negative", effect < 0);
  }

  // Every length is a fit of its own, so its concepts, their order and their effects all change.
  function showStep(step) {
    rows = game.steps[step].rows;
    const longest = Math.max(...rows.map((row) => Math.abs(row[1]))) || 1;
    const entryOf = (button) => button.closest("li") ?? button;
    concepts.forEach((each) => (entryOf(each).hidden = true));
    rows.forEach(([index, effect, , error, doubt], rank) => {
      for (const button of all(`[data-concept="${index}"]`)) {
        const [entry, bar] = [entryOf(button), button.querySelector(".bar")];
        entry.parentElement.append(entry);
        entry.hidden = !bar && rank >= game.pictured;
        button.querySelector(".value").textContent = (effect > 0 ? "+" : "") + format(effect);
        setTone(bar ?? button, effect);
        if (!bar) continue;
        const length = (50 * Math.abs(effect)) / longest;
        bar.firstChild.setAttribute("x", `${effect < 0 ? 50 - length : 50}%`);
        bar.firstChild.setAttribute("width", `${length}%`);
        button.querySelector(".caution").textContent = doubt;
        button.querySelector(".doubt")?.replaceChildren(error === null ? "" : `± ${format(error)}`);
      }
    });
    all("[data-explains]").forEach((each) => {
      each.hidden = !rows.some((row) => row[4] === each.dataset.explains);
    });
    if (rows.length) {
      show("count", rows.length);
      show("fidelity", game.steps[step].fidelity);
    }
    all(".plot .scatter circle").forEach((point, k) => {
      const { masks, low, high } = game.scatter;
      const share = (sumFor([...masks[k]].map((flag) => flag === "1")) - low) / (high - low);
      point.setAttribute("cx", `${100 * Math.min(Math.max(share, 0), 1)}%`);
    });
    choose(rows[0]?.[0] ?? null);
    update();
  }

  // A long input scrolls in its own box. Only that box moves, so the pointer keeps its concept.
  function reveal() {
    const first = switches.find((each) => each.classList.contains("lit"));
    if (!first) return;
    const box = first.parentElement;
    const top = first.getBoundingClientRect().top - box.getBoundingClientRect().top;
    if (top < 0 || top + first.offsetHeight > box.clientHeight) box.scrollTop += top - 32;
  }

  function choose(index) {
    chosen = index;
    concepts.forEach((each) => each.setAttribute("aria-pressed", +each.dataset.concept === index));
    light(index);
  }

  function flip(element) {
    present[element.dataset.player] = !present[element.dataset.player];
    update();
  }

  // The switches are one stop for the Tab key, however many they are; arrows move among them.
  function onKey(event) {
    const at = switches.indexOf(event.target);
    const forward = getComputedStyle(event.target).direction === "rtl" ? -1 : 1;
    const step = { ArrowRight: forward, ArrowLeft: -forward, ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) switches.at((at + step) % switches.length).focus();
    else if (event.key === " " || event.key === "Enter") flip(event.target);
    else return;
    event.preventDefault();
  }

  const rove = (target) => switches.forEach((each) => (each.tabIndex = each === target ? 0 : -1));

  players.forEach((each) => each.addEventListener("click", () => flip(each)));
  switches.forEach((each) => {
    each.addEventListener("keydown", onKey);
    each.addEventListener("focus", () => rove(each));
  });
  concepts.forEach((each) => {
    const index = +each.dataset.concept;
    each.addEventListener("click", () => choose(chosen === index ? null : index));
    for (const name of ["pointerenter", "focus"]) {
      each.addEventListener(name, () => {
        light(index);
        reveal();
      });
    }
    for (const name of ["pointerleave", "blur"]) each.addEventListener(name, () => light(chosen));
  });
  all("[data-set]").forEach((button) =>
    button.addEventListener("click", () => {
      present.fill(button.dataset.set === "on");
      update();
    }),
  );

  rove(switches[0]);
  slider?.addEventListener("input", () => showStep(+slider.value));
  showStep(game.start);
  reveal();
});
