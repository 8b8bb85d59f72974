// Switches between frames that were drawn ahead. They are plain image files, so a page works from a file:// URL.
// slider_pages.py writes the markup. Frames are numbered with the last slider changing fastest.

function connectSliders(figure) {
  const picture = figure.querySelector("img");
  const sliders = [...figure.querySelectorAll("input")].map((input) => ({
    input,
    values: JSON.parse(input.dataset.values),
  }));
  const address = (places) => {
    const frame = places.reduce((before, place, i) => before * sliders[i].values.length + place, 0);
    return `${figure.dataset.frames}${frame}.png`;
  };
  const places = () => sliders.map(({ input }) => input.valueAsNumber);

  function show() {
    const settings = sliders.map(({ input, values }) => {
      const value = values[input.valueAsNumber];
      input.nextElementSibling.textContent = value;
      input.setAttribute("aria-valuetext", value);
      return `${input.getAttribute("aria-label")} = ${value}`;
    });
    picture.src = address(places());
    picture.alt = `The figure at ${settings.join(", ")}`;
  }

  // Fetches the frames along one slider as it is taken hold of, so that dragging does not wait for the network.
  function fetchAlong(moved) {
    sliders[moved].values.forEach((_, to) => {
      new Image().src = address(places().map((place, i) => (i === moved ? to : place)));
    });
  }

  sliders.forEach(({ input }, i) => {
    input.disabled = false;
    input.addEventListener("input", show);
    for (const event of ["focus", "pointerdown"]) input.addEventListener(event, () => fetchAlong(i));
  });
  show();
  window.addEventListener("pageshow", show); // going back restores the inputs, and fires no event of theirs
}

document.addEventListener("DOMContentLoaded", () => document.querySelectorAll(".sliders").forEach(connectSliders));
