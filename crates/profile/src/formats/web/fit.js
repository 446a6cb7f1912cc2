// Fits a frame's name into its bar.

/* exported fit, pattern */

/**
 * The longest spelling that has room, or else the start of the shortest.
 * @param {string[]} spellings The longest first.
 * @param {number} pixels The width of the bar.
 * @returns {string}
 */
function fit(spellings, pixels) {
  const room = Math.floor((pixels - 4) / 7.3);
  const whole = spellings.find((text) => [...text].length <= room);
  if (whole !== undefined || room < 3) return whole ?? "";
  return [...spellings[spellings.length - 1]].slice(0, room - 1).join("") + "…";
}

/**
 * A test for what was typed into a search. A name matches if it has that text, or fits it as a regular expression.
 * Text that starts with a bracket is the name of a marker, such as `[gc]`, and no class of characters.
 * @param {string} typed
 * @returns {(name: string) => boolean}
 */
function pattern(typed) {
  const text = typed.trim().toLowerCase();
  /** @type {RegExp | null} */
  let expression = null;
  try {
    expression = text.startsWith("[") ? null : new RegExp(typed.trim(), "i");
  } catch {
    // It is plain text, then.
  }
  return (name) => text !== "" && (name.toLowerCase().includes(text) || expression?.test(name) === true);
}
